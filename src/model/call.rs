//! The result of a call to the outside world, in terms that the rules can decide on.

/// A call that was accepted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    pub request_id: Option<String>,
    /// The id of what the call created.
    pub created: Option<String>,
}

/// A call that failed, or whose result is unknown.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// It provably had no effect.
    #[error("{0}")]
    NotSent(String),
    /// It may have had its effect, or may still have it.
    #[error("{0}")]
    Lost(String),
    #[error("HTTP {status}: {message}")]
    Answered { status: u16, message: String, request_id: Option<String> },
}

impl Fault {
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Answered { status, .. } => Some(*status),
            Self::NotSent(_) | Self::Lost(_) => None,
        }
    }

    /// OpenStack has no error codes: refusals that share a status differ only in their text.
    pub fn says(&self, text: &str) -> bool {
        matches!(self, Self::Answered { message, .. } if message.contains(text))
    }
}

pub type CallResult = Result<Receipt, Fault>;

pub fn request_id(result: &CallResult) -> Option<&str> {
    match result {
        Ok(Receipt { request_id, .. }) | Err(Fault::Answered { request_id, .. }) => {
            request_id.as_deref()
        }
        Err(_) => None,
    }
}

/// A short digest that is the same in every release, since it is stored: 64-bit FNV-1a of the
/// value's JSON. It tells whether something has changed, and is no defence against forgery.
pub fn fingerprint(value: &impl serde::Serialize) -> u64 {
    let bytes = serde_json::to_vec(value).unwrap_or_default();
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}
