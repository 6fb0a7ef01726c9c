//! Limits on what operators write: settings, credentials, lists and manifests.

use std::time::Duration;

/// Bytes in one file of settings or credentials. 10,000 routers take about 1 MiB.
pub const FILE_BYTES: u64 = 8 << 20;

/// Bytes that a `clouds.yaml` may take in memory with its aliases written out. One cloud takes 2
/// KiB.
pub const YAML_BYTES: usize = 4 << 20;

/// Levels of nesting in a `clouds.yaml`. The deepest real key, a password under a region, is at
/// seven.
pub const YAML_DEPTH: usize = 32;

/// Bytes in one TOML file, and in memory once it is parsed. That allows about 18,000 routers in a file.
pub const TOML_FILE_BYTES: usize = 4 << 20;
pub const TOML_MEMORY_BYTES: usize = 96 << 20;

/// Bytes that a manifest with its config drives, or a list of nodes, may take in memory with aliases
/// written out. That allows 6 KiB for each of 10,000 nodes.
pub const INPUT_MEMORY_BYTES: usize = 64 << 20;

/// The same for one config drive, one node's `instance_info`, or one list of steps.
pub const PAYLOAD_MEMORY_BYTES: usize = 12 << 20;

/// Levels of nesting in a manifest, a config drive or steps. A request adds a few, and may have 128.
pub const INPUT_DEPTH: usize = 100;

/// Lines at the top of a list of nodes in which its header is looked for.
pub const TITLE_LINES: usize = 20;

/// Sections and options in one `ironic.conf`, and bytes in one value. Ironic has about 1,000 options.
pub const INI_ENTRIES: usize = 20_000;
pub const INI_VALUE_BYTES: usize = 1 << 20;

/// `$name` references followed for one value of `ironic.conf`, where they can form a circle.
pub const INI_REFERENCES: u32 = 16;

/// Characters that are kept of an error from the cloud or a command.
pub const MESSAGE_CHARS: usize = 400;

/// Bytes in a config drive, a manifest or user data.
pub const PAYLOAD_BYTES: u64 = 8 << 20;

/// Bytes in one request over the control socket: one payload, even in base64.
pub const REQUEST_BYTES: u64 = 2 * PAYLOAD_BYTES;

/// Nodes in one request over the control socket. The command splits longer lists.
pub const REQUEST_NODES: usize = 10_000;
/// Bytes in all the parts of split requests that wait for their last part, and how long each may wait.
pub const PARTS_BYTES: usize = 2 * INPUT_MEMORY_BYTES;
pub const PARTS_WAIT: Duration = Duration::from_mins(1);

/// Nodes in one list or manifest.
pub const INPUT_NODES: usize = 50_000;

/// Bytes that one such request may take in memory: a whole manifest, and what all its nodes share.
pub const REQUEST_MEMORY_BYTES: usize = INPUT_MEMORY_BYTES + 2 * PAYLOAD_MEMORY_BYTES;
