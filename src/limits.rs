//! Every fixed ceiling, each with its reason. Ceilings that an operator sets are in `config`.

/// Bytes in one answer from the cloud. A page of 1,000 detailed servers takes about 2 MiB.
pub const RESPONSE_BYTES: u64 = 16 << 20;

/// Bytes in one file of settings or credentials. 10,000 routers take about 1 MiB.
pub const FILE_BYTES: u64 = 8 << 20;
