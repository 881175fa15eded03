//! Internal to genz: the collective accelerator.
