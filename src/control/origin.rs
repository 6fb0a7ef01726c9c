//! Who sent a request, and why.

use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

use crate::text::one_line;

/// What a client says about itself. It follows the request, on the same line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub reason: Option<String>,
    /// The client's `SUDO_USER`.
    pub sudo_user: Option<String>,
}

/// The peer's user, and the person behind it if that is someone else.
pub fn identify(stream: &UnixStream, origin: &Origin) -> nix::Result<String> {
    let peer = getsockopt(stream, sockopt::PeerCredentials)?;
    let login = login_uid(peer.pid());
    Ok(describe(peer.uid(), login, origin.sudo_user.as_deref(), user_name))
}

/// The user who logged in, which sudo and su do not change. A service has none, and `ProtectProc`
/// hides that of other users' processes.
fn login_uid(pid: i32) -> Option<u32> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?;
    text.trim().parse().ok().filter(|uid| *uid != u32::MAX)
}

fn user_name(uid: u32) -> String {
    match User::from_uid(Uid::from_raw(uid)) {
        Ok(Some(user)) => user.name,
        _ => format!("uid {uid}"),
    }
}

/// Any client can say any `sudo_user`, so it counts only from root, and is marked as a claim.
fn describe(
    uid: u32,
    login: Option<u32>,
    sudo_user: Option<&str>,
    name_of: impl Fn(u32) -> String,
) -> String {
    let user = name_of(uid);
    match (login, sudo_user.map(one_line)) {
        (Some(login), _) if login != uid => format!("{user} (login {})", name_of(login)),
        (_, Some(claimed)) if uid == 0 && !claimed.is_empty() && claimed != user => {
            format!("{user} (claims sudo by {claimed})")
        }
        _ => user,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_is_believed_first_and_a_claim_only_from_root() {
        let name_of = |uid: u32| ["root", "ann", "bob"][uid as usize].to_owned();
        for (uid, login, claim, expected) in [
            (0, Some(1), Some("bob"), "root (login ann)"),
            (2, Some(1), None, "bob (login ann)"),
            (0, None, Some("bob"), "root (claims sudo by bob)"),
            (0, Some(0), Some("root"), "root"),
            (1, None, Some("bob"), "ann"),
            (1, Some(1), Some("bob"), "ann"),
        ] {
            assert_eq!(describe(uid, login, claim, name_of), expected);
        }
    }
}
