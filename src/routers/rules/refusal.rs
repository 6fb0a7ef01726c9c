//! What a failed call means. This is the only place that reads Nova's and Neutron's error texts.

use crate::model::call::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The call may have had its effect, or may still have it.
    Unclear,
    /// The compute host did not answer Nova, and may still carry out the call.
    HostTimeout,
    /// Neutron could not bind the port. The port now names the server, but the guest lacks it.
    BindingFailed,
    /// The hypervisor refused a hot-plug, which a freshly booted guest may accept.
    Hypervisor,
    /// Any other refusal. The call had no effect.
    Other,
}

impl Refusal {
    pub fn of_nova(fault: &Fault) -> Self {
        if fault.says("MessagingTimeout") {
            Self::HostTimeout
        } else if fault.says("PortBindingFailed") || fault.says("Binding failed") {
            Self::BindingFailed
        } else if fault.says("Failed to attach network adapter") {
            Self::Hypervisor
        } else {
            Self::by_status(fault)
        }
    }

    /// For Neutron and for guests, whose texts make no difference to the next step.
    pub fn by_status(fault: &Fault) -> Self {
        match fault {
            // From 502 on, the answer may come from a proxy while the service carries on.
            Fault::Lost(_) | Fault::Answered { status: 502.., .. } => Self::Unclear,
            Fault::NotSent(_) | Fault::Answered { .. } => Self::Other,
        }
    }

    pub fn may_have_acted(self) -> bool {
        matches!(self, Self::Unclear | Self::HostTimeout)
    }
}
