//! Assembles an emulated Gen-Z fabric and lets programs join it.
