//! What is found out before a VM is rebooted, rebuilt or created.

use super::server_spec::ServerSpec;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PreflightPlan {
    pub purpose: Purpose,
    pub probe: Probe,
    /// The networks of the ports that are to be plugged.
    pub networks: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Purpose {
    #[default]
    Reboot,
    /// With no image, the server keeps its own.
    Rebuild {
        image: Option<String>,
    },
    Create(Box<ServerSpec>),
}

/// Whether to check first that the compute host is up, by asking for the console log.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Probe {
    #[default]
    Skip,
    /// Fails only if Nova answers the probe with a 5xx. `Required` fails on any error.
    Lenient,
    Required,
}

#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// The image's id, for a rebuild or a new VM.
    pub image: String,
    /// The flavor's id, for a new VM.
    pub flavor: String,
    /// Networks that Nova keeps for admins, and which would put a new VM in ERROR.
    pub reserved_networks: Vec<String>,
}

/// The error says why the step must not be taken.
pub type Preflight = Result<Findings, String>;
