//! The errors of Ironic, its ramdisk and sushy whose cause is known. The first row that applies wins.
//!
//! A row names a cause only from the layer that proves it: "unable to connect" means a BMC that is down
//! only if it is the BMC that has failed.

use super::cause::Cause;
use super::cause::Remedy::{Mend, Retry};
use super::layers::Culprit::{
    self, Bmc, Conductor, ImageServer, Inspector, Neutron, Ramdisk, Unknown,
};
use super::layers::Layers;

pub struct KnownError {
    pub cause: Cause,
    /// Who must have failed. Empty if the signs prove the cause by themselves.
    by: &'static [Culprit],
    /// The steps or interfaces in which it must have failed. Empty for any.
    steps: &'static [&'static str],
    /// The error must have one of these. See [`Layers::shows`].
    signs: &'static [&'static str],
    /// A failure for this cause counts against the machine.
    pub is_machines: bool,
    #[cfg(test)]
    pub example: &'static str,
}

pub fn find(layers: &Layers<'_>) -> Option<&'static KnownError> {
    let is_step = |name: &&str| [layers.step, layers.interface].contains(&Some(*name));
    // A time-out names only the step, so only the rows for time-outs can match it.
    let may_apply = |row: &&KnownError| !layers.is_timeout || row.signs == ["timeout reached"];
    KNOWN_ERRORS.iter().filter(may_apply).find(|KnownError { by, steps, signs, .. }| {
        (by.is_empty() || by.contains(&layers.culprit))
            && (steps.is_empty() || steps.iter().any(is_step))
            && signs.iter().any(|sign| layers.shows(sign))
    })
}

pub static KNOWN_ERRORS: &[KnownError] = &[
    // Operations that were ended from outside.
    KnownError {
        cause: Cause {
            id: "aborted_by_maintenance",
            summary: "the operation was aborted, since the node was in maintenance",
            advice: "Learn who set the maintenance.",
            remedy: Retry,
        },
        by: &[],
        steps: &[],
        signs: &["as node is in maintenance mode", "aborted*maintenance mode"],
        is_machines: false,
        #[cfg(test)]
        example: "Cleaning aborted as node is in maintenance mode",
    },
    KnownError {
        cause: Cause {
            id: "aborted",
            summary: "someone aborted the operation",
            advice: "Learn why, from `pointsman history` or the API's log.",
            remedy: Retry,
        },
        by: &[],
        steps: &[],
        signs: &[
            "by request,",
            "aborted by request",
            "canceled by operator",
            "cancelled by operator",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "By request, the clean operation was aborted",
    },
    KnownError {
        cause: Cause {
            id: "conductor_restart",
            summary: "its conductor stopped during the operation",
            advice: "See that the conductor is running again.",
            remedy: Retry,
        },
        by: &[],
        steps: &[],
        signs: &[
            "conductor take over",
            "can't be resumed by conductor",
            "aborted*conductor restart",
            "aborted by a restart",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Operation was aborted due to conductor take over",
    },
    // The node's record, and Ironic's settings.
    KnownError {
        cause: Cause {
            id: "no_driver",
            summary: "no running conductor has its driver",
            advice: "Enable the driver on a conductor of the node's group, or correct the node's driver or conductor_group.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["no conductor service registered"],
        is_machines: false,
        #[cfg(test)]
        example: "No conductor service registered which supports driver idrac",
    },
    KnownError {
        cause: Cause {
            id: "no_port",
            summary: "the node has no port to boot from",
            advice: "Create a port with the MAC that it boots from, and enable PXE on it.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["does not have any port", "no available pxe-enabled port", "no pxe-enabled port"],
        is_machines: false,
        #[cfg(test)]
        example: "Node x does not have any port associated with it.",
    },
    KnownError {
        cause: Cause {
            id: "interface_disabled",
            summary: "one of the node's interfaces is switched off",
            advice: "Enable it on the conductor, change the node, and then switch it off again.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["could not find the following interface"],
        is_machines: false,
        #[cfg(test)]
        example: "Could not find the following interface in the 'ironic.hardware.interfaces.deploy' entrypoint: iscsi.",
    },
    KnownError {
        cause: Cause {
            id: "concurrency_limit",
            summary: "too many nodes deploy or clean at once",
            advice: "Wait, or clear the nodes that are stuck in a wait: they count too. A restart does not help.",
            remedy: Retry,
        },
        by: &[],
        steps: &[],
        signs: &["concurrent action limit"],
        is_machines: false,
        #[cfg(test)]
        example: "The concurrent action limit for provisioning has been exceeded",
    },
    KnownError {
        cause: Cause {
            id: "adoption_details",
            summary: "adoption lacks details of the image",
            advice: "Set them in instance_info, and adopt again. Never provide it: it holds a live system.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["adopt*missing are"],
        is_machines: false,
        #[cfg(test)]
        example: "Error while attempting to adopt node x: Cannot validate image information. Missing are: ['instance_info.kernel']",
    },
    KnownError {
        cause: Cause {
            id: "missing_setting",
            summary: "the node's record lacks a setting",
            advice: "Set the fields that the error names. `baremetal node validate` lists them all.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "missing are*_info",
            "_info*missing are",
            "missing the following*_info",
            "are missing*driver_info",
            "must be provided for*image_source",
            "missing*in node's",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Cannot validate PXE bootloader. Some parameters were missing in node's driver_info. Missing are: ['deploy_kernel']",
    },
    KnownError {
        cause: Cause {
            id: "step_unsupported",
            summary: "a step does not exist for this node, or has wrong arguments",
            advice: "Correct the step, or give the node an interface or a ramdisk that has it.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "does not support this*step",
            "step not found",
            "is not allowed. disallowed by operator",
            "step*has these invalid arguments",
            "step*is missing these required",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Cannot clean node x: node does not support this clean step: {'interface': 'bios', 'step': 'wash'}",
    },
    KnownError {
        cause: Cause {
            id: "fast_track",
            summary: "fast track counts on a ramdisk that Ironic cannot address",
            advice: "Power the node off first.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["requires agent_url"],
        is_machines: false,
        #[cfg(test)]
        example: "Agent driver requires agent_url in driver_internal_info",
    },
    KnownError {
        cause: Cause {
            id: "duplicate_mac",
            summary: "several nodes have the same MAC",
            advice: "Correct the MAC, or switch off the BMC's USB NIC.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "duplicatenodeonlookup",
            "multiple nodes match",
            "multiple matching nodes",
            "port with mac address*already exists",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "DuplicateNodeOnLookup",
    },
    // The BMC.
    KnownError {
        cause: Cause {
            id: "bmc_certificate",
            summary: "the BMC's certificate is not trusted",
            advice: "Give its CA in the node's redfish_verify_ca.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &["certificate_verify_failed", "certificate verify failed"],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to get power state for node x. Error: Unable to connect to https://bmc: [SSL: CERTIFICATE_VERIFY_FAILED]",
    },
    KnownError {
        cause: Cause {
            id: "bmc_sessions",
            summary: "the BMC has no free session",
            advice: "Close its stale sessions or reset it, and find the program that leaves them open.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "sessionlimitexceeded",
            "maximum number of user sessions",
            "insufficient resources for session",
            "too many*sessions",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to get power state for node x. Error: HTTP POST https://bmc/redfish/v1/Sessions returned code 400. The maximum number of user sessions is reached.",
    },
    KnownError {
        cause: Cause {
            id: "bmc_licence",
            summary: "the BMC lacks the licence for this feature",
            advice: "Install the licence, or boot the node from the network instead of virtual media.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &["license", "licence"],
        is_machines: true,
        #[cfg(test)]
        example: "Deploy step deploy.deploy failed: HTTP POST https://bmc/redfish/v1/Managers/1/VirtualMedia/2 returned code 403. iLO.2.14.LicenseKeyRequired",
    },
    KnownError {
        cause: Cause {
            id: "bmc_login",
            summary: "the BMC refuses the login",
            advice: "Correct the user and password in the node's driver_info, and see that the user may control the machine.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "code 401",
            "code 403",
            "unauthorized",
            "authentication error",
            "rakp 2",
            "no x-auth-token",
            "invalid user name",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to get power state for node x. Error: HTTP GET https://bmc/redfish/v1 returned code 401.",
    },
    KnownError {
        cause: Cause {
            id: "bmc_resource",
            summary: "the node's Redfish address names no system",
            advice: "Correct redfish_system_id in driver_info. The BMC lists its systems at /redfish/v1/Systems.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "is missing from the resource /redfish/v1/managers",
            "is missing from the resource /redfish/v1/chassis",
            "resource*/redfish/v1/systems*not found",
            "power state*/redfish/v1/systems*code 404",
            "exactly one*computersystem",
            "not exactly one system",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to get power state for node x. Error: The attribute Boot is missing from the resource /redfish/v1/Managers/1",
    },
    KnownError {
        cause: Cause {
            id: "virtual_media",
            summary: "the BMC cannot attach the virtual media",
            advice: "The BMC fetches the ISO itself, so check that it reaches and trusts the conductor's web server. Eject any media that are attached.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "insertmedia",
            "ejectmedia",
            "no suitable virtual media",
            "inserting virtual media",
            "unable to mount remote",
            "virtual media*already",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Deploy step deploy.deploy failed: HTTP POST https://bmc/redfish/v1/Managers/1/VirtualMedia/CD/Actions/VirtualMedia.InsertMedia returned code 400.",
    },
    KnownError {
        cause: Cause {
            id: "boot_mode",
            summary: "the BMC cannot set the boot mode",
            advice: "Set it in the firmware, or ask for the mode that the node has.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["setting boot mode", "waiting for boot mode", "boot mode is not allowed"],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to inspect hardware. Reason: Setting boot mode to bios failed for node x.",
    },
    KnownError {
        cause: Cause {
            id: "secure_boot",
            summary: "the BMC cannot change secure boot",
            advice: "Set it in the firmware, or take secure_boot out of the capabilities.",
            remedy: Mend,
        },
        by: &[Bmc, Unknown],
        steps: &[],
        signs: &[
            "set secure boot",
            "setting secure boot",
            "support*secure boot",
            "waiting for secure boot",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Deploy step deploy.deploy failed: Redfish exception occurred. Error: Failed to set secure boot state on node x to True",
    },
    KnownError {
        cause: Cause {
            id: "teardown_outage",
            summary: "the tear-down failed, as when the BMC or an API is down",
            advice: "Mend the BMC or the service that the error names.",
            remedy: Retry,
        },
        by: &[Bmc, Unknown],
        steps: &[],
        signs: &["failed to tear down. error", "failed to tear down: "],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to tear down. Error: Redfish connection failed",
    },
    KnownError {
        cause: Cause {
            id: "bmc_busy",
            summary: "the BMC is busy with other work",
            advice: "Wait for its job or its restart to end. If it stays busy, clear its job queue or reset it.",
            remedy: Retry,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "code 503",
            "servicetemporarilyunavailable",
            "job*already",
            "pending configuration",
            "unabletomodifyduringsystempost",
            "lifecycle controller*in use",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Deploy step deploy.deploy failed: HTTP PATCH https://bmc/redfish/v1/Systems/1 returned code 400. iLO.2.15.UnableToModifyDuringSystemPOST",
    },
    KnownError {
        cause: Cause {
            id: "boot_device",
            summary: "the BMC did not take the boot device",
            advice: "Try the same call on the BMC directly. For IPMI, set ipmi_disable_boot_timeout to false if it rejects the raw command; otherwise update its firmware.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "ipmi call failed: raw 0x00 0x08",
            "ipmi call failed: chassis bootdev",
            "set boot device*code 4",
            "bootsourceoverride*code 4",
            "code 4*bootsourceoverride",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to inspect hardware. Reason: unable to start inspection: IPMI call failed: raw 0x00 0x08 0x03 0x08.",
    },
    KnownError {
        cause: Cause {
            id: "bmc_unreachable",
            summary: "the BMC cannot be reached",
            advice: "Try the BMC from the conductor's host. IPMI gives the same error for a wrong login.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "unable to connect",
            "connection failed",
            "etimedout",
            "ipmi call failed: power status",
            "no route to host",
            "unable to establish ipmi",
            "ipmitool*timed out",
            "connection refused",
            "max retries exceeded",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to get power state for node x. Error: IPMI call failed: power status.",
    },
    KnownError {
        cause: Cause {
            id: "power_change",
            summary: "the BMC did not carry out a power change",
            advice: "Try the BMC directly. If a soft power-off failed, use a hard one.",
            remedy: Retry,
        },
        by: &[Bmc],
        steps: &[],
        signs: &[
            "failed to change power state",
            "failed to set node power state",
            "setting power state",
            "ipmi call failed: power o",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Failed to change power state to 'soft power off' by 'soft power off'.",
    },
    // Neutron and the inspector.
    KnownError {
        cause: Cause {
            id: "neutron_ports",
            summary: "the cleaning or provisioning port cannot be made",
            advice: "Check physical_network and local_link_connection of the node's ports, and Neutron's log.",
            remedy: Mend,
        },
        by: &[Neutron],
        steps: &[],
        signs: &["failed to create neutron ports", "could not create neutron port"],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to create neutron ports for node x",
    },
    KnownError {
        cause: Cause {
            id: "orphaned_port",
            summary: "a leftover Neutron port has the node's MAC",
            advice: "Find that port by the MAC, and delete it once it is proved unused.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "failed to update mac address",
            "update mac address on port",
            "mac address*is in use",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to update MAC address on Neutron port y",
    },
    KnownError {
        cause: Cause {
            id: "tenant_network",
            summary: "the node's port could not be bound to its network",
            advice: "Read Neutron's log, and check the switch and the local_link_connection of the node's ports.",
            remedy: Mend,
        },
        by: &[Neutron],
        steps: &[],
        signs: &[
            "could not add public network vif",
            "to tenant networks",
            "failed to bind",
            "binding failed",
            "failed to reach status active",
            "unable to set binding",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Could not add public network VIF y to node x",
    },
    KnownError {
        cause: Cause {
            id: "network_setting",
            summary: "a network that the node needs is not set, or does not exist",
            advice: "Correct the network that the error names, in driver_info or ironic.conf, or attach a VIF.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "network with name or uuid",
            "_network*not set",
            "_network*is not configured",
            "no vifs found",
            "no neutron ports or portgroups are associated",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to prepare node x for cleaning: cleaning network with name or UUID clean was not found",
    },
    KnownError {
        cause: Cause {
            id: "inspector_login",
            summary: "the inspector refuses the conductor's login",
            advice: "Correct the login in the section [inspector] of ironic.conf.",
            remedy: Mend,
        },
        by: &[Inspector],
        steps: &[],
        signs: &["401*unauthorized", "403*forbidden"],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to inspect hardware. Reason: unable to start inspection: HttpException: 401: Client Error for url: https://192.0.2.1:5050/v1/introspection/NODE, 401 Unauthorized",
    },
    KnownError {
        cause: Cause {
            id: "inspector_unreachable",
            summary: "the conductor cannot reach the inspector",
            advice: "Start ironic-inspector, or correct its address in the [inspector] section of ironic.conf.",
            remedy: Mend,
        },
        by: &[Inspector],
        steps: &[],
        signs: &[
            "could not contact",
            "unable to establish connection",
            "connection refused",
            "no introspection endpoint",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to inspect hardware. Reason: unable to start inspection: Could not contact ironic-inspector for version discovery",
    },
    // The conductor's host.
    KnownError {
        cause: Cause {
            id: "conductor_web_server",
            summary: "the conductor's own web server does not serve its copy of the image",
            advice: "Check http_url and http_root in the [deploy] section of ironic.conf, and the server that they describe.",
            remedy: Mend,
        },
        by: &[ImageServer, Ramdisk],
        steps: &[],
        signs: &[
            "/agent_images/*got http code",
            "/agent_images/*connection",
            "/agent_images/*status code",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to prepare to deploy: Validation of image href http://a/agent_images/x failed, reason: Got HTTP code 404 instead of 200 in response to HEAD request.",
    },
    KnownError {
        cause: Cause {
            id: "conductor_disk",
            summary: "the conductor's disk is full",
            advice: "Free space in the conductor's image cache and temporary folder.",
            remedy: Mend,
        },
        by: &[Conductor, ImageServer, Unknown],
        steps: &[],
        signs: &["doesn't have enough disk space", "failed to prepare*no space left"],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to prepare to deploy: [Errno 28] No space left on device",
    },
    KnownError {
        cause: Cause {
            id: "conductor_memory",
            summary: "the conductor's host is short of memory",
            advice: "Run fewer deploys at once, or use raw images, which it need not convert.",
            remedy: Retry,
        },
        by: &[Conductor, Unknown],
        steps: &[],
        signs: &["available memory at*insufficient"],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to prepare to deploy: Available memory at 900, Insufficient as 1024 is required to proceed at this time.",
    },
    KnownError {
        cause: Cause {
            id: "conductor_folders",
            summary: "the conductor's folders are not usable",
            advice: "Its cache (master_path) and its HTTP or TFTP root must be on one file system, and writable by the conductor.",
            remedy: Mend,
        },
        by: &[Conductor, Unknown],
        steps: &[],
        signs: &["cross-device link", "[errno 13]", "is not writable", "[errno 30]"],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to prepare node x for cleaning: Could not link image error: [Errno 18] Invalid cross-device link",
    },
    KnownError {
        cause: Cause {
            id: "boot_image_build",
            summary: "the conductor could not build the boot ISO",
            advice: "Install the tool that the error names on the conductor, and check the `bootloader` and isolinux settings.",
            remedy: Mend,
        },
        by: &[Conductor, Unknown],
        steps: &[],
        signs: &["creating*image failed"],
        is_machines: false,
        #[cfg(test)]
        example: "Deploy step deploy.deploy failed: Creating iso image failed: Unexpected error while running command. Command: mkisofs",
    },
    // Images.
    KnownError {
        cause: Cause {
            id: "image_checksum",
            summary: "the image does not match its checksum, or the checksum cannot be used",
            advice: "Correct the checksum or the image. A checksum file must list the image by its file name.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "against checksum",
            "checksum did not match",
            "checksum is invalid",
            "checksum file does not contain",
            "invalid checksum file",
            "checksum algorithm",
            "unable to identify checksum",
            "md5 support is disabled",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Image with image id x failed to verify against checksum.",
    },
    KnownError {
        cause: Cause {
            id: "image_certificate",
            summary: "the image server's certificate is not trusted",
            advice: "Give its CA to whoever fetches the image: webserver_verify_ca for the conductor, or the CA bundle of the ramdisk.",
            remedy: Mend,
        },
        by: &[ImageServer, Ramdisk],
        steps: &[],
        signs: &["image*certificate verify failed", "image*certificate_verify_failed"],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to prepare to deploy: Validation of image href https://a/b failed, reason: [SSL: CERTIFICATE_VERIFY_FAILED]",
    },
    KnownError {
        cause: Cause {
            id: "config_drive_expired",
            summary: "the config drive's temporary address has expired",
            advice: "Give the config drive again.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "configdrive*code 401",
            "configdrive*unauthorized",
            "configdrive*expired",
            "config drive*expired",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Can't download the configdrive content for node x. Got status code 401",
    },
    KnownError {
        cause: Cause {
            id: "disk_too_small",
            summary: "the image is larger than the disk or partition that it is written to",
            advice: "Use a smaller image, or name a larger disk with a root device hint.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "write image to device*no space left",
            "cannot grow device files",
            "is outside of the device",
            "too small for*image",
            "image*is larger than",
            "output file is smaller than input",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Deploy step deploy.write_image failed on node x. Download of image a failed: Unable to write image to device /dev/sda. Error: [Errno 28] No space left on device",
    },
    KnownError {
        cause: Cause {
            id: "ramdisk_memory",
            summary: "the image does not fit in the ramdisk's memory",
            advice: "Use a raw image, which is streamed, or add memory.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "write image to /tmp*no space left",
            "memory size is too small for requested image",
            "not enough memory*image",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Unable to write image to /tmp/x. Error: [Errno 28] No space left on device",
    },
    KnownError {
        cause: Cause {
            id: "image_format",
            summary: "the image's format is not the declared one, or is not allowed",
            advice: "Set image_disk_format, as --image-format does, to what `qemu-img info` shows.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "unknown driver 'gpt'",
            "image is not valid for use",
            "format*does not match",
            "unexpected*image format",
            "is not in qcow2 format",
            "security: ",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Deploy step deploy.write_image failed on node x. qemu-img: Could not open '/tmp/v2.raw': Unknown driver 'gpt'",
    },
    KnownError {
        cause: Cause {
            id: "image_address",
            summary: "the address of an image or a boot file does not work",
            advice: "Correct the address in the error, or its server. It comes from image_source, or from deploy_kernel or deploy_ramdisk in driver_info.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "validation of image href",
            "invalid image href",
            "image*could not be found.",
            "not authorized for image",
            "failed to download image*code 40",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Validation of image href http://a/b failed, reason: Got HTTP code 404",
    },
    KnownError {
        cause: Cause {
            id: "image_download",
            summary: "the ramdisk could not download the image",
            advice: "Check that the image's server answers from the provisioning network: its name, its route and the MTU.",
            remedy: Retry,
        },
        by: &[Ramdisk, Unknown],
        steps: &[],
        signs: &[
            "download of image*status code",
            "download of image*connection",
            "download of image*timed out",
            "download of image*max retries",
            "download of image*incompleteread",
            "image download timeout",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Deploy step deploy.write_image failed on node x. Error downloading image: Download of image a failed: HTTPConnectionPool: Max retries exceeded",
    },
    KnownError {
        cause: Cause {
            id: "image_type",
            summary: "a whole-disk image was taken for a partition image",
            advice: "Remove kernel and ramdisk from instance_info, or set image_type.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["not a block device"],
        is_machines: false,
        #[cfg(test)]
        example: "/dev/sda2 is not a block device",
    },
    KnownError {
        cause: Cause {
            id: "image_damaged",
            summary: "the disk has no partition table after the write, so the image is damaged or the disk loses writes",
            advice: "If the image deploys on other nodes, check this node's disk and its sector size. Otherwise check the file with qemu-img info: a compressed file, or a partition image, is no whole disk.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "valid mbr partition table",
            "valid partition table",
            "unrecognised disk label",
            "image is corrupt",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Disk /dev/sda does not contain a valid MBR partition table",
    },
    KnownError {
        cause: Cause {
            id: "bootloader",
            summary: "the boot loader could not be set up",
            advice: "Use an image with an EFI partition if the node boots by UEFI. If efibootmgr failed, remove old boot entries from the firmware.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "no efi partition",
            "install a bootloader",
            "installing grub2 boot loader",
            "efibootmgr",
            "no efi bootloader",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Failed to install a bootloader when deploying node x: No EFI partition could be detected on device /dev/sda",
    },
    // Disks.
    KnownError {
        cause: Cause {
            id: "root_device",
            summary: "the root device hints match no disk, or the ramdisk sees none that is large enough",
            advice: "Compare the hints with the inventory, and use a serial number or WWN.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["no suitable device", "no disks satisfied root device hints"],
        is_machines: false,
        #[cfg(test)]
        example: "No suitable device was found for deployment using these hints",
    },
    KnownError {
        cause: Cause {
            id: "wrong_disk",
            summary: "the default disk is not the one that was meant",
            advice: "Set a root device hint before you repeat, or another disk may be overwritten.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["no medium found"],
        is_machines: false,
        #[cfg(test)]
        example: "Could not open /dev/sda: No medium found",
    },
    KnownError {
        cause: Cause {
            id: "disk_read_only",
            summary: "a disk is read-only",
            advice: "Make it writable, or unplug it. To leave it unerased, name it in properties.skip_block_devices.",
            remedy: Mend,
        },
        by: &[Ramdisk, Unknown],
        steps: &[],
        signs: &["flagged read-only", "/dev/*read-only file system"],
        is_machines: true,
        #[cfg(test)]
        example: "Clean step deploy.erase_devices failed on node x. Failed to invoke erase of device /dev/vda as the device is flagged read-only",
    },
    KnownError {
        cause: Cause {
            id: "disk_protected",
            summary: "the ramdisk found a shared file system on a disk, and has refused to erase it",
            advice: "See whose storage that is, and disconnect it from the machine.",
            remedy: Mend,
        },
        by: &[Ramdisk, Unknown],
        steps: &[],
        signs: &["protected device located"],
        is_machines: false,
        #[cfg(test)]
        example: "Clean step deploy.erase_devices failed on node x. Protected device located, cleaning aborted. Protected partition located on device /dev/sdb.",
    },
    KnownError {
        cause: Cause {
            id: "disk_error",
            summary: "a disk fails writes",
            advice: "Check the disk and its controller. A RAID volume that is still being built can fail so too.",
            remedy: Mend,
        },
        by: &[Ramdisk, Unknown],
        steps: &[],
        signs: &["input/output error", "i/o error"],
        is_machines: true,
        #[cfg(test)]
        example: "cannot write the image to /dev/sda: Input/output error",
    },
    KnownError {
        cause: Cause {
            id: "disk_busy",
            summary: "a disk is held by something in the ramdisk, such as an old RAID or LVM set",
            advice: "Remove the old set with a cleaning that deletes the RAID configuration.",
            remedy: Mend,
        },
        by: &[Ramdisk, Unknown],
        steps: &[],
        signs: &["device or resource busy"],
        is_machines: true,
        #[cfg(test)]
        example: "Clean step deploy.erase_devices failed on node x. wipefs: error: /dev/sda: probing initialization failed: Device or resource busy",
    },
    KnownError {
        cause: Cause {
            id: "erase_failed",
            summary: "a secure erase has failed, so the disk could not be erased",
            advice: "The ramdisk's log names the disk. Unlock or replace it, or set continue_if_disk_secure_erase_fails to overwrite it instead.",
            remedy: Mend,
        },
        by: &[Ramdisk, Unknown],
        steps: &[],
        signs: &[
            "could not find method: erase_block_device",
            "secure erase",
            "is frozen and cannot be erased",
            "failed to nvme format",
            "security-unlock",
            "security password",
        ],
        is_machines: true,
        #[cfg(test)]
        example: "Clean step deploy.erase_devices failed on node x. Could not find method: erase_block_device",
    },
    // The ramdisk.
    KnownError {
        cause: Cause {
            id: "ramdisk_certificate",
            summary: "the conductor does not trust the ramdisk's certificate",
            advice: "Check the machine's clock, since the ramdisk makes its certificate at each boot.",
            remedy: Mend,
        },
        by: &[Ramdisk],
        steps: &[],
        signs: &["agent*certificate verify failed", "agent*certificate_verify_failed"],
        is_machines: true,
        #[cfg(test)]
        example: "Connection to agent failed: Failed to connect to the agent running on node x. Error: certificate verify failed: certificate is not yet valid",
    },
    KnownError {
        cause: Cause {
            id: "ramdisk_unreachable",
            summary: "the conductor cannot reach the ramdisk",
            advice: "Check the route and the firewall from the conductor to port 9999 of the node. Its console shows whether the ramdisk still runs.",
            remedy: Retry,
        },
        by: &[Ramdisk],
        steps: &[],
        signs: &["connection to agent failed", "failed to connect to the agent"],
        is_machines: true,
        #[cfg(test)]
        example: "Deploy step deploy.deploy failed: Connection to agent failed: Failed to connect to the agent running on node x. Error: No route to host",
    },
    KnownError {
        cause: Cause {
            id: "ramdisk_token",
            summary: "the ramdisk's token is not the one that Ironic has",
            advice: "Power the node off, so that the next try boots a fresh ramdisk.",
            remedy: Retry,
        },
        by: &[],
        steps: &[],
        signs: &["token invalid", "invalid or missing agent token", "agent token is required"],
        is_machines: false,
        #[cfg(test)]
        example: "Agent API for node x returned HTTP status code 401 with error: Token invalid.",
    },
    KnownError {
        cause: Cause {
            id: "ramdisk_version",
            summary: "the ramdisk does not fit this conductor, or was replaced during the operation",
            advice: "Use a ramdisk of the conductor's release, and power the node off first.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &["version mismatch", "versionmismatch", "unknown command", "agent*too old"],
        is_machines: false,
        #[cfg(test)]
        example: "Clean step deploy.erase_devices failed on node x. Hardware managers version mismatch, reload agent with correct version",
    },
    // Steps that are known by their name, where nothing above says more.
    KnownError {
        cause: Cause {
            id: "firmware_timeout",
            summary: "a firmware or BIOS step in the BMC took longer than Ironic waits",
            advice: "Look at the BMC's job queue, and let the job end. Then check which firmware the node has.",
            remedy: Mend,
        },
        by: &[Bmc],
        steps: &["firmware", "update_firmware", "bios"],
        signs: &["timeout reached"],
        is_machines: true,
        #[cfg(test)]
        example: "Timeout reached while servicing the node. Failed on step {'interface': 'firmware', 'step': 'update'}.",
    },
    KnownError {
        cause: Cause {
            id: "firmware_update",
            summary: "a firmware update failed",
            advice: "Check which firmware the node has now.",
            remedy: Retry,
        },
        by: &[],
        steps: &[],
        signs: &["firmware update failed", "firmware update*failed"],
        is_machines: true,
        #[cfg(test)]
        example: "Firmware update failed for node x",
    },
    KnownError {
        cause: Cause {
            id: "burn_in",
            summary: "the machine has failed its burn-in",
            advice: "Read the ramdisk's log, and replace the part that failed.",
            remedy: Mend,
        },
        by: &[Ramdisk, Unknown],
        steps: &["burnin_cpu", "burnin_disk", "burnin_gpu", "burnin_memory", "burnin_network"],
        signs: &["stress-ng", "fio ", "failed with error"],
        is_machines: true,
        #[cfg(test)]
        example: "Clean step deploy.burnin_memory failed on node x. stress-ng (vm) failed with error",
    },
    KnownError {
        cause: Cause {
            id: "raid_step",
            summary: "a RAID step failed",
            advice: "Compare target_raid_config with the node's disks. If the node has no RAID controller, drop the step.",
            remedy: Mend,
        },
        by: &[Bmc, Ramdisk, Unknown],
        steps: &["raid"],
        signs: &["step"],
        is_machines: true,
        #[cfg(test)]
        example: "Node x failed step {'interface': 'raid', 'step': 'delete_configuration'}",
    },
    KnownError {
        cause: Cause {
            id: "software_defect",
            summary: "Ironic, a library or the ramdisk has crashed on a defect",
            advice: "Find the traceback in the conductor's or the ramdisk's log. Check that their libraries are of the same release, and look for a fix upstream.",
            remedy: Mend,
        },
        by: &[],
        steps: &[],
        signs: &[
            "object has no attribute",
            "object is not subscriptable",
            "object is not iterable",
            "attributeerror",
            "typeerror",
            "keyerror",
            "indexerror",
            "unboundlocalerror",
            "unexpected keyword argument",
            "no module named",
        ],
        is_machines: false,
        #[cfg(test)]
        example: "Unexpected error when processing next clean step. TypeError: 'NoneType' object is not subscriptable",
    },
];
