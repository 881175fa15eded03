//! Gen-Z 1.1 packets, their CRCs, and Ethernet frames of them.
