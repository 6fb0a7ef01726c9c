//! Why a node is unwell: one row for each cause. The first row that applies wins.

use super::case::{Case, Wait};
use super::steps::Ramdisk;
use super::watchdog::{Trouble, is_released_by_restart};
use crate::model::State;
use crate::model::diagnosis::Symptom;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Repeating the operation is sure to fail until a person has changed something.
    Mend,
    /// Repeating it may work.
    Retry,
    /// The error is not in the table. Repeating may work, and each such error is a cause of its own.
    Unknown,
}

#[derive(Debug)]
pub struct Cause {
    /// Its name in JSON and in the metrics.
    pub id: &'static str,
    applies: fn(Case<'_>) -> bool,
    pub summary: &'static str,
    pub advice: &'static str,
    pub remedy: Remedy,
}

/// `None` if the node is well.
pub fn diagnose(case: Case<'_>) -> Option<&'static Cause> {
    case.symptom()?;
    Some(CAUSES.iter().find(|cause| (cause.applies)(case)).unwrap_or(&UNEXPLAINED))
}

pub fn all() -> impl Iterator<Item = &'static Cause> {
    CAUSES.iter().chain([&UNEXPLAINED])
}

fn is_about_bmc(case: Case<'_>) -> bool {
    case.says(&["power state", "power_state", "redfish", "ipmi"])
}

/// A time-out with no step means that the ramdisk never asked for one.
fn has_not_booted(case: Case<'_>) -> bool {
    let was_heard = case.steps.is_some_and(|steps| matches!(steps.ramdisk, Ramdisk::Heartbeat(_)));
    let has_timed_out =
        case.says(&["timeout reached while"]) && !case.says(&["boot mode", "secure boot"]);
    let is_in_step =
        case.says(&["failed on step {'"]) || case.step().is_some_and(|step| step != "deploy");
    case.wait() == Some(Wait::NeverHeard) || has_timed_out && !was_heard && !is_in_step
}

static UNEXPLAINED: Cause = Cause {
    id: "unexplained",
    applies: |_| true,
    summary: "it has failed, and no error is on record",
    advice: "Search the conductor's log for the node's UUID.",
    remedy: Remedy::Retry,
};

static CAUSES: &[Cause] = &[
    // What only a rollout knows.
    Cause {
        id: "check_failed",
        applies: |case| {
            case.symptom() == Some(Symptom::OutOfService)
                && case.left_out.is_some_and(|it| it.has_failed_check)
        },
        summary: "Ironic has finished, but the node has not passed its check",
        advice: "Look at the node's console and its service. The agent tries the check again after each sweep, and hands the node back once that passes.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "not_handed_back",
        applies: |case| case.symptom() == Some(Symptom::OutOfService),
        summary: "a rollout could not hand the node back to service",
        advice: "Mend what the result names.",
        remedy: Remedy::Mend,
    },
    // What a conductor holds, or has lost.
    Cause {
        id: "dead_conductor_lock",
        applies: |case| matches!(case.trouble, Some(Trouble::DeadLock(_))),
        summary: "a conductor died holding the lock",
        advice: "Start that conductor again: its restart clears its locks. Disks are kept.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "stranded_in_servicing",
        applies: |case| {
            case.trouble == Some(&Trouble::Orphan)
                && !is_released_by_restart(case.node, case.settings.release())
        },
        summary: "no conductor holds it, and on this release a restart does not release a servicing",
        advice: "No request moves it. Upgrade Ironic to 2025.1, or set its provision_state to 'service failed' in Ironic's database. Disks are kept.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "lost_worker",
        applies: |case| case.trouble == Some(&Trouble::Orphan),
        summary: "no conductor holds it: a worker was lost, or none was free",
        advice: "Restart the conductor that owns the node while it is idle. Each restart releases up to periodic_max_workers (8) nodes in each state. Disks are kept.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "bmc_hung",
        applies: |case| case.is_locked_for_long(),
        summary: "a slow or hung BMC call holds the lock",
        advice: "Wait a little, then reset the BMC. Restart the conductor only if that does not help.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "worker_blocked",
        applies: |case| {
            case.trouble.is_some_and(Trouble::is_overdue) && case.node.provision_state.is_working()
        },
        summary: "a live conductor has held it for hours",
        advice: "Read the conductor's log, and check its storage. If the step hangs, only a restart of the conductor ends it.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "no_driver",
        applies: |case| case.lacks_driver || case.says(&["no conductor service registered"]),
        summary: "no running conductor has its driver",
        advice: "Enable the driver on a conductor of the node's group, or correct the node's driver or conductor_group.",
        remedy: Remedy::Mend,
    },
    // Waits that have not ended.
    Cause {
        id: "wait_in_maintenance",
        applies: |case| case.node.maintenance && case.node.provision_state.is_waiting(),
        summary: "maintenance was set during a wait, which Ironic then never ends",
        advice: "Learn who set the maintenance. Check the last heartbeat and the ports above before you end it.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "hung_step",
        applies: |case| case.wait() == Some(Wait::Hung),
        summary: "the ramdisk is alive, and its step does not end",
        advice: "Read the ramdisk's log. A full erase or a firmware update may really take this long, and must not be aborted.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "silent_ramdisk",
        applies: |case| case.wait() == Some(Wait::Silent),
        summary: "the ramdisk came up, and has fallen silent",
        advice: "Look at the node's console and network. If the API's log says that an agent token is required, abort and repeat, so that it boots afresh.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "no_port",
        applies: |case| case.says(&["does not have any port"]),
        summary: "the node has no port",
        advice: "Create a port with the MAC that it boots from.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "no_boot",
        applies: |case| has_not_booted(case),
        summary: "the ramdisk never called back",
        advice: "Watch the console during a boot. If one rack fails, check DHCP, the firewall, edge ports and LACP. If one model fails, check UEFI against BIOS. If all fail, check the addresses of the kernel, the ramdisk and the API.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "ramdisk_timeout",
        applies: |case| {
            case.says(&[
                "timeout reached while cleaning",
                "timeout reached while servicing",
                "timeout reached while waiting for callback",
            ])
        },
        summary: "the ramdisk fell silent in a step, and Ironic gave up",
        advice: "Look at the node's console and the ramdisk's log.",
        remedy: Remedy::Retry,
    },
    // The BMC.
    Cause {
        id: "bmc_certificate",
        applies: |case| case.says(&["certificate_verify_failed"]) && is_about_bmc(case),
        summary: "the BMC's certificate is not trusted",
        advice: "Give its CA in the node's redfish_verify_ca.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "bmc_login",
        applies: |case| {
            is_about_bmc(case)
                && case.says(&[
                    "code 401",
                    "code 403",
                    "unauthorized",
                    "authentication error",
                    "rakp 2",
                ])
        },
        summary: "the BMC refuses the login",
        advice: "Correct the user and password in the node's driver_info.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "power_failure",
        applies: |case| case.node.fault.as_deref() == Some("power failure"),
        summary: "the BMC has stopped answering (power failure)",
        advice: "Mend the BMC, its network or its login. Ironic then ends the maintenance by itself, at its next check (every five minutes by default).",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "boot_mode",
        applies: |case| case.says(&["setting boot mode", "waiting for boot mode"]),
        summary: "the BMC cannot set the boot mode",
        advice: "Set it in the firmware, or ask for the mode that the node has.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "teardown_outage",
        applies: |case| {
            case.says(&["failed to tear down"]) && case.node.provision_state == State::Error
        },
        summary: "the tear-down failed, as when the BMC or an API is down",
        advice: "Mend the BMC or the service that the error names.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "bmc_unreachable",
        applies: |case| {
            is_about_bmc(case)
                && case.says(&[
                    "unable to connect",
                    "connection failed",
                    "etimedout",
                    "ipmi call failed",
                    "no route to host",
                ])
        },
        summary: "the BMC cannot be reached",
        advice: "Try the BMC from the conductor's host. IPMI gives the same error for a wrong login.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "power_change",
        applies: |case| case.says(&["failed to change power state"]),
        summary: "a power change was accepted, and then failed",
        advice: "Try the BMC directly. If a soft power-off failed, use a hard one.",
        remedy: Remedy::Retry,
    },
    // Images and disks.
    Cause {
        id: "image_address",
        applies: |case| case.says(&["validation of image href"]),
        summary: "the image's address is wrong",
        advice: "Correct image_source, or the server that it names.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "image_checksum",
        applies: |case| {
            case.says(&["against checksum", "checksum did not match", "checksum is invalid"])
        },
        summary: "the image does not match its checksum",
        advice: "Correct the checksum or the image.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "config_drive_expired",
        applies: |case| {
            case.says(&["configdrive", "config drive"])
                && case.says(&["code 401", "unauthorized", "expired"])
        },
        summary: "the config drive's temporary address has expired",
        advice: "Give the config drive again.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "root_device",
        applies: |case| case.says(&["no suitable device"]),
        summary: "the root device hints match no disk",
        advice: "Compare them with the inventory, and use a serial number or WWN.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "wrong_disk",
        applies: |case| case.says(&["no medium found"]),
        summary: "the default disk is not the one that was meant",
        advice: "Set a root device hint before you repeat, or another disk may be overwritten.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "image_type",
        applies: |case| case.says(&["not a block device"]),
        summary: "a whole-disk image was taken for a partition image",
        advice: "Remove kernel and ramdisk from instance_info, or set image_type.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "image_damaged",
        applies: |case| case.says(&["valid mbr partition table", "blkid"]),
        summary: "the image is cut short, or has no partition table",
        advice: "Check the file with qemu-img info.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "ramdisk_memory",
        // The conductor's own disk may be full too, and that fails before the image is written.
        applies: |case| {
            case.says(&["no space left", "not enough memory"])
                && case.says(&["write_image", "write image", "prepare_image"])
        },
        summary: "the image does not fit in the ramdisk's memory",
        advice: "Use a raw image, which is streamed, or add memory.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "disk_error",
        applies: |case| case.says(&["input/output error", "i/o error"]),
        summary: "a disk fails writes",
        advice: "Test the disk. If it is bad, put the node in maintenance with that reason until it is replaced.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "adoption_details",
        applies: |case| {
            case.node.provision_state == State::AdoptFailed && case.says(&["missing are"])
        },
        summary: "adoption lacks details of the image",
        advice: "Set them in instance_info, and adopt again. Never provide it: it holds a live system.",
        remedy: Remedy::Mend,
    },
    // The ramdisk and its steps.
    Cause {
        id: "fast_track",
        applies: |case| case.says(&["requires agent_url"]),
        summary: "fast track counts on a ramdisk that Ironic cannot address",
        advice: "Power the node off first.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "duplicate_mac",
        applies: |case| case.says(&["duplicatenodeonlookup", "multiple nodes match"]),
        summary: "several nodes have the same MAC",
        advice: "Correct the MAC, or switch off the BMC's USB NIC.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "raid_step",
        applies: |case| case.says(&["delete_configuration", "create_configuration"]),
        summary: "a RAID step failed",
        advice: "If the node has no RAID controller, drop the step.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "firmware_update",
        applies: |case| {
            case.node.provision_state == State::ServiceFailed && case.says(&["firmware"])
        },
        summary: "a firmware update failed in service",
        advice: "Check which firmware the node has now.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "aborted_by_maintenance",
        applies: |case| case.says(&["as node is in maintenance mode"]),
        summary: "the operation was aborted, since the node was in maintenance",
        advice: "Learn who set the maintenance.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "aborted",
        applies: |case| case.says(&["by request"]),
        summary: "someone aborted the operation",
        advice: "Learn why, from `pointsman history` or the API's log.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "conductor_restart",
        applies: |case| case.says(&["conductor take over", "can't be resumed by conductor"]),
        summary: "its conductor stopped during the operation",
        advice: "See that the conductor is running again.",
        remedy: Remedy::Retry,
    },
    // Neutron and Nova.
    Cause {
        id: "neutron_ports",
        applies: |case| case.says(&["failed to create neutron ports"]),
        summary: "the cleaning or provisioning port cannot be made",
        advice: "Check physical_network and local_link_connection of the node's ports, and Neutron's log.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "orphaned_port",
        applies: |case| case.says(&["failed to update mac address"]),
        summary: "a leftover Neutron port has the node's MAC",
        advice: "Find that port by the MAC, and delete it once it is proved unused.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "tenant_network",
        applies: |case| case.says(&["could not add public network vif", "to tenant networks"]),
        summary: "the move to the tenant's network failed",
        advice: "Mend Neutron.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "stale_claim",
        applies: |case| case.has_stale_claim(),
        summary: "it is available, and an instance or allocation still claims it",
        advice: "Confirm in all projects that the instance or allocation is gone.",
        remedy: Remedy::Mend,
    },
    // Settings and limits.
    Cause {
        id: "interface_disabled",
        applies: |case| case.says(&["could not find the following interface"]),
        summary: "one of the node's interfaces is switched off",
        advice: "Enable it on the conductor, change the node, and then switch it off again.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "concurrency_limit",
        applies: |case| case.says(&["concurrent action limit"]),
        summary: "too many nodes deploy or clean at once",
        advice: "Wait, or clear the nodes that are stuck in a wait: they count too. A restart does not help.",
        remedy: Remedy::Retry,
    },
    // The general cases.
    Cause {
        id: "other_error",
        applies: |case| {
            case.error().is_some()
                && case.symptom() != Some(Symptom::Maintenance)
                && case.symptom() != Some(Symptom::Hold)
        },
        summary: "Ironic reports an error that has no entry here",
        advice: "Read the error, and the conductor's log around that time.",
        remedy: Remedy::Unknown,
    },
    Cause {
        id: "hidden_error",
        applies: |case| case.node.is_redacted && case.node.provision_state.is_failed(),
        summary: "it has failed, and the error is hidden from this login",
        advice: "Ask the node's owner, or use a system-scoped login.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "overdue",
        applies: |case| case.trouble.is_some_and(Trouble::is_overdue),
        summary: "it has waited too long",
        advice: "Look at the node's console and its network boot.",
        remedy: Remedy::Retry,
    },
    Cause {
        id: "unknown_state",
        applies: |case| matches!(case.node.provision_state, State::Unknown(_)),
        summary: "its state is not one that this release knows",
        advice: "Use the baremetal command for it, or upgrade pointsman.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "maintenance",
        applies: |case| case.symptom() == Some(Symptom::Maintenance),
        summary: "it is in maintenance",
        advice: "It is left alone for as long as that lasts.",
        remedy: Remedy::Mend,
    },
    Cause {
        id: "hold",
        applies: |case| case.node.provision_state.is_held(),
        summary: "it waits at a hold step",
        advice: "It goes on when a person says so.",
        remedy: Remedy::Retry,
    },
];
