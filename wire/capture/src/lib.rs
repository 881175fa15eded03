//! Internal to genz: reads and writes captures, hex and hardware traces.
