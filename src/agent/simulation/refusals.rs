//! The ways in which the services are known to turn a change down.

use serde_json::{Value, json};

const IRONIC: &[(u16, &str)] = &[
    (503, "Requested action cannot be performed due to lack of free conductor workers."),
    (503, "The concurrent action limit for provisioning has been exceeded"),
    (503, "Resource temporarily unavailable, please retry."),
    (500, "Unable to establish connection to http://conductor"),
    (500, "cannot access local variable"),
    (404, "No valid host was found."),
    (404, "Node x could not be found."),
    (409, "Node x is locked by host y"),
    (409, "Node x can not be updated while a state transition is in progress."),
    (409, "Can not delete node x"),
    (409, "Node x is associated with instance y"),
    (400, "The requested action can not be performed on node x"),
    (400, "The operation can't be performed on node x because it's in maintenance mode."),
    (400, "Schema error: BODY is not valid"),
    (403, "Node x is protected and cannot be undeployed, rebuilt or deleted"),
    (401, "Incorrect username or password"),
    (406, "Request not acceptable."),
];

/// A failed binding has consequences, and is left to the simulated Neutron.
const NOVA: &[(u16, &str)] = &[
    (409, "Port x is still in use."),
    (400, "Port x is still in use."),
    (404, "Port id x could not be found."),
    (400, "Port x not usable for instance y."),
    (403, "It is not allowed to create an interface on external network x"),
    (500, "Failed to attach network adapter device to y"),
    (500, "Unexpected API Error. <class 'oslo_messaging.exceptions.MessagingTimeout'>"),
    (404, "Instance y could not be found."),
    (409, "Cannot do that to instance y while it is in vm_state building"),
    (409, "Cannot do that to instance y while it is in task_state rebooting"),
    (409, "Instance y is locked"),
    (403, "Quota exceeded for instances"),
];

const OTHERS: &[(u16, &str)] = &[
    (412, "Constrained to 1, but current revision is 2"),
    (403, "disallowed by policy"),
    (422, "The config failed to validate."),
    (500, "Request Failed: internal server error while processing your request."),
];

pub fn any(path: &str, body: &Value, random: &mut fastrand::Rng) -> (u16, Value) {
    let known = match path.split('/').nth(1) {
        Some("baremetal") => IRONIC,
        Some("compute") => NOVA,
        _ => OTHERS,
    };
    let (status, message) = random.choice(known).unwrap();
    (*status, json!({"error": {"message": message.replace("BODY", &body.to_string())}}))
}
