//! Internal to genz: the virtual-time driver.
