//! `pointsman demo`: the real agent, over its real socket and HTTP client, against the simulator.
//! Every figure is read back from the run, and the command fails if a fix does not work.

use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use clap::Parser;
use crossbeam_channel::Sender;
use serde_json::{Value, json};

use super::direct::{Direct, Examine};
use super::login::Login;
use super::output::{Colour, Output};
use super::{Cli, Command, ask};
use crate::agent::{Clients, Event};
use crate::api::{Failure, Request, RouterRequest};
use crate::bounds::lock;
use crate::config::Config;
use crate::control::Client;
use crate::credentials::{Cloud, Env, Service};
use crate::daemon::Daemon;
use crate::http::Method;
use crate::model::diagnosis::Tool;
use crate::model::router::State;
use crate::openstack::session::{Call, Session};
use crate::sim::{self, Settings, Sim};
use crate::time::Time;

type Result<T = ()> = std::result::Result<T, Failure>;

fn failed(error: impl std::fmt::Display) -> Failure {
    Failure::Failed(format!("the demo failed: {error}"))
}

struct Demo<'a> {
    out: &'a Output,
    sim: Arc<Mutex<Sim>>,
    /// Another client of the cloud, beside the agent.
    other_client: Session,
    client: Client,
}

pub fn run(out: &Output) -> Result {
    let scratch = tempfile::Builder::new()
        .prefix("pointsman-demo-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir()
        .map_err(failed)?;
    let folder = scratch.path();
    let mut sim =
        Sim::new(Settings { deploy_time: Duration::from_millis(900), ..Settings::default() });
    sim.seed_nodes(3);
    let routers = sim.seed_routers("routers", 2, Time::now()).ok_or(failed("no routers"))?;
    let sim = Arc::new(Mutex::new(sim));
    let server = sim::serve(Arc::clone(&sim), (Ipv4Addr::LOCALHOST, 0).into()).map_err(failed)?;
    let config = configure(folder, &format!("http://{}", server.addr()), &routers)?;
    let other_client = Session::connect(
        Cloud::find(None, Some(&folder.join("clouds.yaml")), &Env::new()).map_err(failed)?,
    )
    .map_err(failed)?;
    let demo = Demo {
        out,
        sim,
        other_client,
        client: Client {
            socket: config.paths.socket.clone(),
            origin: Default::default(),
            is_in_command: false,
        },
    };

    let failing_server = &routers[0].server_id;
    demo.call(
        Service::Compute,
        Method::POST,
        &format!("/servers/{failing_server}/metadata"),
        Some(json!({"metadata": {"lab:attach": "fail"}})),
    )?;
    let daemon = Daemon::start(&config, false)?;
    let inbox = daemon.inbox();
    let agent = thread::Builder::new()
        .spawn(move || daemon.run(false))
        .map_err(|error| Failure::Failed(format!("cannot start a thread: {error}")))?;
    let shown = demo.show_all(failing_server, &inbox, &config);
    // If the agent has ended by itself, the join says why.
    let _ = inbox.send(Event::Stop);
    agent.join().map_err(|_| failed("the agent panicked"))??;
    out.report(&shown?, |_| ());
    Ok(())
}

fn configure(folder: &Path, url: &str, routers: &[sim::Router]) -> Result<Config> {
    let login = json!({
        "auth_url": format!("{url}/identity"), "username": "routers", "password": "routers-password",
        "project_name": "routers", "domain_name": "Default",
    });
    let cloud = json!({"auth": login, "baremetal_endpoint_override": format!("{url}/baremetal")});
    let clouds = json!({"clouds": {"demo": cloud}});
    fs::write(folder.join("clouds.yaml"), clouds.to_string()).map_err(failed)?;
    let mut text = format!(
        "state_dir = 'state'\nsocket = 'control.sock'\nclouds_file = 'clouds.yaml'\n\
         [nodes]\nendpoint = '{url}/baremetal'\nworkers = 1\nqueue = 1\nmax_in_flight = 1\npoll_interval = '100ms'\n\
         [routers]\nsweep_interval = '200ms'\nretry_delay = '200ms'\n"
    );
    for (name, router) in ["edge-1", "edge-2"].iter().zip(routers) {
        let ports = json!([router.management.name, router.ports[0].name, router.ports[1].name]);
        text += &format!(
            "[[router]]\nname = '{name}'\nserver = '{}'\nports = {ports}\n",
            router.server_id
        );
    }
    Ok(Config::parse(&folder.join("pointsman.toml"), text, &Env::new())?)
}

impl Demo<'_> {
    fn show_all(
        &self,
        failing_server: &str,
        inbox: &Sender<Event>,
        config: &Config,
    ) -> Result<Value> {
        let nodes = self.stranded_nodes()?;
        let routers = self.hot_plug_loop(failing_server)?;
        let rollout = self.bad_image(inbox, config)?;
        let triage = self.triage(config)?;
        Ok(json!({"nodes": nodes, "routers": routers, "rollout": rollout, "triage": triage}))
    }

    fn stranded_nodes(&self) -> Result<Value> {
        self.out.coloured(
            Colour::Yellow,
            "Incident 1: nodes stranded in `deploying` when no worker is free",
        );
        self.say("The agent has one worker, room for one operation at the conductor, and a queue of one.");
        self.run_command("node deploy node-0000", 0)?;
        // Its job has the queue's one place until it starts.
        self.await_that("node-0000 did not start", || Ok(self.count("states/provision") > 0))?;
        self.run_command("node deploy node-0001", 0)?;
        self.run_command("node deploy node-0002", 75)?;
        self.run_command("node list", 0)?;
        let refused = self.call(Service::Baremetal, Method::GET, "/v1/nodes/node-0002", None)?;
        let requests = self.count(refused["uuid"].as_str().unwrap_or_default());
        let state = &refused["provision_state"];
        self.say(&format!("Ironic has had {requests} requests to change node-0002, which it shows as {state}. The same request works later:"));
        self.require(requests == 0 && state == "available", "the refused node was changed")?;
        self.run_command("node deploy node-0002 --wait", 0)?;
        Ok(json!({"requests_for_refused_node": requests, "state_of_refused_node": state}))
    }

    fn hot_plug_loop(&self, failing_server: &str) -> Result<Value> {
        self.out.line("");
        self.out.coloured(
            Colour::Yellow,
            "Incident 2: a router that loops between configure and replug",
        );
        self.say("Nova has refused every attach to edge-1 since the agent started.");
        self.await_state("edge-1", State::Cooldown)?;
        self.await_state("edge-2", State::Configured)?;
        self.run_command("router list", 0)?;
        let attaches = || self.count(&format!("{failing_server}/os-interface"));
        let before = attaches();
        thread::sleep(Duration::from_secs(2));
        let later = attaches() - before;
        self.say(&format!("Nova got {before} attach calls for edge-1's two missing ports, and {later} more in two seconds of sweeps."));
        self.require(before <= 6 && later == 0, "the attach calls did not stop")?;
        self.call(
            Service::Compute,
            Method::DELETE,
            &format!("/servers/{failing_server}/metadata/lab:attach"),
            None,
        )?;
        self.say("Now the fault is gone. The end of the cooldown would do the same as this:");
        self.run_command("router reset edge-1 --wait", 0)?;
        self.run_command("router list", 0)?;
        Ok(json!({"attaches_before_cooldown": before, "attaches_in_cooldown": later}))
    }

    fn bad_image(&self, inbox: &Sender<Event>, config: &Config) -> Result<Value> {
        self.out.line("");
        self.out.coloured(Colour::Yellow, "A rollout: a bad image costs one node");
        let mut roomy = config.clone();
        if let Some((settings, _)) = &mut roomy.nodes {
            Arc::make_mut(settings).queue = 16;
        }
        let clients = Clients::connect(&roomy, Arc::default()).map_err(failed)?;
        inbox.send(Event::Reload(Ok(Box::new((roomy, clients))))).map_err(failed)?;
        let error =
            "Deploy step deploy.write_image failed: image failed to verify against checksum";
        let fault = json!([{"op": "add", "path": "/driver_info", "value": {"lab_deploy": "fail", "lab_error": error}}]);
        for node in ["node-0000", "node-0001", "node-0002"] {
            self.call(
                Service::Baremetal,
                Method::PATCH,
                &format!("/v1/nodes/{node}"),
                Some(fault.clone()),
            )?;
        }
        self.say("The new image will fail on every node, and the operator gives no limits.");
        self.run_command("node rebuild node-* --image file:///new.img --yes --wait", 1)?;
        let listed = self.call(Service::Baremetal, Method::GET, "/v1/nodes", None)?;
        let nodes = listed["nodes"].as_array().into_iter().flatten();
        let in_service = nodes.filter(|node| node["provision_state"] == "active").count();
        self.say(&format!("Ironic shows {in_service} of the 3 nodes still in service."));
        self.require(in_service == 2, "the rollout did not stop at its canary")?;
        Ok(json!({"nodes_still_in_service": in_service}))
    }

    fn triage(&self, config: &Config) -> Result<Value> {
        self.out.line("");
        self.out.coloured(
            Colour::Yellow,
            "Triage: what is wrong, by cause. It needs no agent, and only reads",
        );
        self.say("$ pointsman triage");
        let direct = Direct::new(
            Login { config: config.clone(), tool: Tool::Pointsman, env: Default::default() },
            Examine::AllUnwell,
        )?;
        let found =
            super::triage::run(&Default::default(), &direct, None, &self.out.muted_if_json());
        let causes: Vec<_> =
            direct.status().attention.into_iter().filter_map(|finding| finding.cause).collect();
        self.require(found.is_err() && causes == ["image_checksum"], "triage missed the cause")?;
        Ok(json!({"causes": causes}))
    }

    fn say(&self, text: &str) {
        self.out.line("");
        self.out.line(text);
    }

    fn require(&self, holds: bool, otherwise: &str) -> Result {
        if holds { Ok(()) } else { Err(failed(otherwise)) }
    }

    /// Runs a command as an operator would type it, and expects it to exit with `code`.
    fn run_command(&self, line: &str, code: u8) -> Result {
        self.say(&format!("$ pointsman {line}"));
        let out = self.out.muted_if_json();
        let result = match Cli::try_parse_from(["pointsman"].into_iter().chain(line.split(' ')))
            .map_err(failed)?
            .command
        {
            Command::Node(command) => command.run(&self.client, &out),
            Command::Router(command) => command.run(&self.client, &out),
            _ => Err(failed(line)),
        };
        let exit = result.map_err(|failure| {
            out.line(format_args!("pointsman: {failure} (exit {})", failure.exit_code()));
            failure.exit_code()
        });
        self.require(exit.err().unwrap_or(0) == code, &format!("`{line}` did not exit with {code}"))
    }

    fn await_state(&self, name: &str, state: State) -> Result {
        self.await_that(&format!("{name} did not reach {state}"), || {
            let show = Request::Router(RouterRequest::Show { name: name.into() });
            Ok(ask!(self.client, show, Routers)?.iter().any(|router| router.state == state))
        })
    }

    fn await_that(&self, otherwise: &str, holds: impl Fn() -> Result<bool>) -> Result {
        let began = Instant::now();
        while !holds()? {
            self.require(began.elapsed() < Duration::from_secs(10), otherwise)?;
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    fn call(
        &self,
        service: Service,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<Value> {
        let headers = vec![("x-openstack-ironic-api-version", "1.11".into())];
        let reply = self
            .other_client
            .call(
                service,
                &Call { method, path: path.into(), headers, body, timeout: Duration::from_secs(5) },
            )
            .map_err(failed)?;
        self.require(reply.status < 300, &format!("{path} answered {}", reply.status))?;
        Ok(serde_json::from_slice(&reply.body).unwrap_or_default())
    }

    /// The changing requests that the cloud has had for paths with `part` in them.
    fn count(&self, part: &str) -> usize {
        let sim = lock(&self.sim);
        sim.log().iter().filter(|change| change.path.contains(part)).count()
    }
}
