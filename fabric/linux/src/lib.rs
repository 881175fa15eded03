//! Internal to genz: the network-namespace driver.
