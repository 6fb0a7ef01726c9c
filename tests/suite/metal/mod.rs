//! Ironic as operators run it: behind Keystone, with machines that boot a ramdisk.
//!
//! A real lab takes a minute to start, so a test goes through several scenes on one, and
//! `tests/lab/run` runs these tests one at a time.

mod contract;
