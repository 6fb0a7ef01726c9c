//! `pointsman simulate`: the simulated cloud as a process of its own.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use crate::bounds::lock;
use crate::model::release::Series;
use crate::sim::{self, RamdiskTimes, Settings, Sim};
use crate::time::{Time, parse_duration};

/// How far the guests' files may lag while no request comes.
const TICK: Duration = Duration::from_millis(20);

/// Serve a simulated OpenStack on loopback, and print its address
///
/// Ironic is at /baremetal, Keystone at /identity/v3, Nova at /compute/v2.1 and Neutron at
/// /network. The users are routers, other and admin; each has a project of the same name and the
/// password NAME-password. For --ironic-keystone there are also ironic, in the project service, and
/// tenant-admin and tenant-member, in the project tenant; admin may ask for system scope.
#[derive(clap::Args)]
pub struct Args {
    /// Port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 0)]
    port: u16,
    /// Act as the Ironic of this series of OpenStack
    #[arg(long, default_value = "2026.2")]
    release: Series,
    /// Available nodes to start with
    #[arg(long, default_value_t = 0)]
    nodes: u16,
    /// Routers to start with, each with two ports to attach
    #[arg(long, default_value_t = 0)]
    routers: u16,
    /// Size of the conductor's worker pool
    #[arg(long, default_value_t = 300)]
    workers: usize,
    /// Largest page of nodes or servers
    #[arg(long, default_value_t = 1000)]
    max_limit: usize,
    /// How long a deploy or a tear-down takes
    #[arg(long, default_value = "200ms", value_parser = parse_duration)]
    deploy_time: Duration,
    /// How long any other step takes
    #[arg(long, default_value = "20ms", value_parser = parse_duration)]
    step_time: Duration,
    /// How long a node may wait for its ramdisk
    #[arg(long, default_value = "30m", value_parser = parse_duration)]
    callback_timeout: Duration,
    /// How long Nova waits for a stopped compute host
    #[arg(long, default_value = "60s", value_parser = parse_duration)]
    rpc_timeout: Duration,
    /// How long a token lasts
    #[arg(long, default_value = "1h", value_parser = parse_duration)]
    token_lifetime: Duration,
    /// Make Ironic ask for this login
    #[arg(long, value_name = "USER:PASSWORD")]
    http_basic: Option<String>,
    /// Answer "still in use" with 400, as Nova once did
    #[arg(long)]
    in_use_is_400: bool,
    /// Put Ironic behind Keystone, with the default policies
    #[arg(long, conflicts_with = "http_basic")]
    ironic_keystone: bool,
    /// Let the service login see every node, as rbac_service_role_elevated_access does
    #[arg(long, requires = "ironic_keystone")]
    elevated_service: bool,
    /// Deploy and clean with a ramdisk; a deploy then holds a worker for --deploy-time at its end
    #[arg(long)]
    ramdisk: bool,
    /// How long a ramdisk takes to boot
    #[arg(long, default_value = "200ms", value_parser = parse_duration, requires = "ramdisk")]
    boot_time: Duration,
    /// How long a ramdisk takes to write an image
    #[arg(long, default_value = "400ms", value_parser = parse_duration, requires = "ramdisk")]
    write_time: Duration,
    /// How long a ramdisk takes over a clean step
    #[arg(long, default_value = "200ms", value_parser = parse_duration, requires = "ramdisk")]
    clean_time: Duration,
    /// Time between a ramdisk's heartbeats
    #[arg(long, default_value = "200ms", value_parser = parse_interval, requires = "ramdisk")]
    heartbeat_interval: Duration,
    /// How long a killed conductor is still listed as alive
    #[arg(long, default_value = "60s", value_parser = parse_duration)]
    heartbeat_timeout: Duration,
    /// Refuse a deploy while this many are under way
    #[arg(long, value_name = "N")]
    max_concurrent_deploy: Option<usize>,
    /// Refuse a manual cleaning or a tear-down while this many nodes are being cleaned
    #[arg(long, value_name = "N")]
    max_concurrent_clean: Option<usize>,
    /// Erase a node's last_error after this long, as power sync does
    #[arg(long, value_parser = parse_interval)]
    power_sync_interval: Option<Duration>,
    /// Source of every id
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Keep what each guest sees in DIR/SERVER_ID.json
    #[arg(long, value_name = "DIR")]
    guests: Option<PathBuf>,
}

/// The time between events that repeat. With none between them, the simulated clock would stop.
fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration(text).map_err(|error| error.to_string())?;
    if interval < Duration::from_millis(1) {
        return Err("the interval must be 1ms or more".into());
    }
    Ok(interval)
}

pub fn run(args: &Args) -> io::Result<()> {
    let ramdisk = RamdiskTimes {
        boot: args.boot_time,
        write: args.write_time,
        clean: args.clean_time,
        heartbeat: args.heartbeat_interval,
    };
    let mut sim = Sim::new(Settings {
        conductors: 1,
        seed: args.seed,
        api: args.release.0,
        workers: args.workers,
        max_limit: args.max_limit,
        deploy_time: args.deploy_time,
        step_time: args.step_time,
        callback_timeout: args.callback_timeout,
        rpc_timeout: args.rpc_timeout,
        token_lifetime: args.token_lifetime,
        http_basic: args.http_basic.clone(),
        in_use_is_400: args.in_use_is_400,
        ironic_keystone: args.ironic_keystone,
        elevated_service: args.elevated_service,
        ramdisk: args.ramdisk.then_some(ramdisk),
        heartbeat_timeout: args.heartbeat_timeout,
        max_concurrent_deploy: args.max_concurrent_deploy,
        max_concurrent_clean: args.max_concurrent_clean,
        power_sync_interval: args.power_sync_interval,
    });
    sim.seed_nodes(args.nodes.into());
    sim.seed_routers("routers", args.routers.into(), Time::now())
        .ok_or_else(|| io::Error::other("the networks have no room for so many routers"))?;
    let sim = Arc::new(Mutex::new(sim));
    let addr = (Ipv4Addr::LOCALHOST, args.port).into();
    let server = match args.guests.clone() {
        None => sim::serve(sim.clone(), addr)?,
        Some(dir) => {
            fs::create_dir_all(&dir)?;
            sim::serve_watched(sim.clone(), addr, move |sim| write_guests(sim, &dir))?
        }
    };
    writeln!(io::stdout(), "http://{}", server.addr())?;
    loop {
        let Some(dir) = &args.guests else {
            thread::park();
            continue;
        };
        thread::sleep(TICK);
        let mut sim = lock(&sim);
        sim.advance(Time::now());
        write_guests(&mut sim, dir);
    }
}

/// Brings the files up to date. Each is replaced atomically.
fn write_guests(sim: &mut Sim, dir: &Path) {
    for server in sim.take_changed_guests() {
        let (draft, path) = (dir.join(".draft"), dir.join(format!("{server}.json")));
        let written = match sim.guest(&server) {
            Some(guest) => fs::write(&draft, format!("{}\n", serde_json::json!(guest)))
                .and_then(|()| fs::rename(&draft, &path)),
            None if path.exists() => fs::remove_file(&path),
            None => Ok(()),
        };
        if let Err(error) = written {
            eprintln!("pointsman: cannot update {}: {error}", path.display());
        }
    }
}
