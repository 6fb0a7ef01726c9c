//! What a failed call to Ironic means. Ironic has no error codes, so this is where its words are read.

use crate::model::call::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Refusal {
    /// The conductor had no free worker, and rolled the node back.
    NoWorker,
    /// `max_concurrent_deploy` or `max_concurrent_clean` is reached. That counts nodes in the whole
    /// cloud, and says nothing about free workers.
    ConcurrencyLimit,
    /// No conductor is running for the node.
    NoConductor,
    RateLimited,
    /// The call never left, the login had expired, or the node was locked.
    NotNow,
    Forbidden,
    /// Repeating the call would get the same answer.
    Final,
    /// A 503 that is not Ironic's own. A proxy may give it after the call has gone through.
    ProxyOverloaded,
    /// The API has lost its connection to the conductor, perhaps after the call went through.
    ConductorUnreachable,
    /// The answer was lost on the way. The call may have had its effect.
    NoAnswer,
    /// Ironic failed by itself. The call may have had its effect, and repeating it would not help.
    ServerError,
}

impl Refusal {
    pub fn of(fault: &Fault) -> Self {
        let says = |words: &[&str]| words.iter().any(|text| fault.says(text));
        let status = match fault {
            Fault::NotSent(_) => return Self::NotNow,
            Fault::Lost(_) => return Self::NoAnswer,
            Fault::Answered { status, .. } => *status,
        };
        match status {
            401 => Self::NotNow,
            403 => Self::Forbidden,
            404 if says(&["No valid host"]) => Self::NoConductor,
            409 if says(&["is locked by", "state transition"]) => Self::NotNow,
            429 => Self::RateLimited,
            ..500 => Self::Final,
            500 if says(&["Unable to establish connection", "MessagingTimeout"]) => {
                Self::ConductorUnreachable
            }
            // OpenStack 2023.1 answers 500.
            500 | 503 if says(&["concurrent action limit"]) => Self::ConcurrencyLimit,
            500 => Self::ServerError,
            503 if says(&["free conductor workers"]) => Self::NoWorker,
            503 if says(&["temporarily unavailable"]) => Self::NoConductor,
            503 => Self::ProxyOverloaded,
            _ => Self::NoAnswer,
        }
    }

    pub fn may_have_acted(self) -> bool {
        matches!(
            self,
            Self::ProxyOverloaded | Self::ConductorUnreachable | Self::NoAnswer | Self::ServerError
        )
    }

    /// Whether less work should be sent for a while.
    pub fn is_overload(self) -> bool {
        matches!(self, Self::NoWorker | Self::RateLimited | Self::ProxyOverloaded)
    }
}
