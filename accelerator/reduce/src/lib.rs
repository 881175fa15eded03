//! Internal to genz: data types, operators and filters over slices.
