//! Ironic's provision states, and the verbs that each allows.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Verb;

macro_rules! states {
    ($($state:ident = $text:literal => [$($verb:ident),*],)*) => {
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        pub enum State {
            #[default]
            $($state,)*
            /// A state of a later Ironic. Nodes in it are left alone.
            Unknown(Box<str>),
        }

        impl State {
            pub const KNOWN: &[Self] = &[$(Self::$state),*];

            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$state => $text,)*
                    Self::Unknown(text) => text,
                }
            }

            /// The verbs that Ironic accepts in this state, power verbs aside.
            pub fn verbs(&self) -> &'static [Verb] {
                match self {
                    $(Self::$state => &[$(Verb::$verb),*],)*
                    Self::Unknown(_) => &[],
                }
            }
        }
    };
}

states! {
    Enroll = "enroll" => [Manage, Delete],
    Verifying = "verifying" => [],
    Manageable = "manageable" => [Provide, Clean, Inspect, Adopt, Delete],
    Available = "available" => [Deploy, Manage, Delete],
    Deploying = "deploying" => [],
    DeployWait = "wait call-back" => [Abort, Undeploy],
    DeployHold = "deploy hold" => [Unhold, Abort],
    DeployFailed = "deploy failed" => [Deploy, Rebuild, Undeploy],
    Active = "active" => [Rebuild, Undeploy, Rescue, Service],
    Deleting = "deleting" => [],
    Deleted = "deleted" => [],
    Error = "error" => [Rebuild, Undeploy],
    Cleaning = "cleaning" => [Manage],
    CleanWait = "clean wait" => [Abort],
    CleanHold = "clean hold" => [Unhold, Abort],
    CleanFailed = "clean failed" => [Manage],
    Inspecting = "inspecting" => [],
    InspectWait = "inspect wait" => [Abort],
    InspectFailed = "inspect failed" => [Manage, Inspect],
    Adopting = "adopting" => [],
    AdoptFailed = "adopt failed" => [Manage, Adopt, Delete],
    Rescuing = "rescuing" => [],
    RescueWait = "rescue wait" => [Abort, Undeploy],
    RescueFailed = "rescue failed" => [Rescue, Unrescue, Undeploy],
    Rescue = "rescue" => [Rescue, Unrescue, Undeploy],
    Unrescuing = "unrescuing" => [],
    UnrescueFailed = "unrescue failed" => [Rescue, Unrescue, Undeploy],
    Servicing = "servicing" => [],
    ServiceWait = "service wait" => [Abort, Undeploy],
    ServiceHold = "service hold" => [Unhold, Abort, Service],
    ServiceFailed = "service failed" => [Service, Rescue, Undeploy, Abort],
}

impl State {
    /// An *-ing* state: a conductor should hold the node's lock and a worker.
    pub fn is_working(&self) -> bool {
        use State::*;
        matches!(
            self,
            Verifying
                | Deploying
                | Deleting
                | Deleted
                | Cleaning
                | Inspecting
                | Adopting
                | Rescuing
                | Unrescuing
                | Servicing
        )
    }

    /// The node waits for its ramdisk. No conductor holds a lock or a worker for it.
    pub fn is_waiting(&self) -> bool {
        use State::*;
        matches!(self, DeployWait | CleanWait | InspectWait | RescueWait | ServiceWait)
    }

    /// An operation is under way.
    pub fn is_busy(&self) -> bool {
        self.is_working() || self.is_waiting()
    }

    /// The node waits for a person.
    pub fn is_held(&self) -> bool {
        matches!(self, Self::DeployHold | Self::CleanHold | Self::ServiceHold)
    }

    /// A tenant's system is on the disk, or may be, and has not been torn down.
    pub fn is_occupied(&self) -> bool {
        use State::*;
        self.verbs().contains(&Verb::Undeploy)
            || matches!(
                self,
                Deploying
                    | DeployHold
                    | Deleting
                    | Deleted
                    | Rescuing
                    | Unrescuing
                    | Servicing
                    | ServiceHold
            )
    }

    pub fn is_cleaning(&self) -> bool {
        matches!(self, Self::Cleaning | Self::CleanWait | Self::CleanHold)
    }

    pub fn is_failed(&self) -> bool {
        *self == Self::Error || self.as_str().ends_with(" failed")
    }

    /// Whether an operation that is under way in this state ends in `failed` if it fails.
    pub fn fails_into(&self, failed: &Self) -> bool {
        use State::*;
        matches!(
            (self, failed),
            (Deploying | DeployWait, DeployFailed)
                | (Deleting | Deleted, Error | CleanFailed)
                | (Cleaning | CleanWait, CleanFailed)
                | (Inspecting | InspectWait, InspectFailed)
                | (Adopting, AdoptFailed)
                | (Rescuing | RescueWait, RescueFailed)
                | (Unrescuing, UnrescueFailed)
                | (Servicing | ServiceWait, ServiceFailed)
        )
    }
}

impl From<String> for State {
    fn from(text: String) -> Self {
        let known = Self::KNOWN.iter().find(|state| state.as_str() == text);
        known.cloned().unwrap_or_else(|| Self::Unknown(text.into()))
    }
}

impl From<State> for String {
    fn from(state: State) -> Self {
        state.to_string()
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
