use std::time::Duration;

use super::*;

const NODES: &str = "[nodes]\nendpoint = 'http://127.0.0.1:6385'\n";

fn env() -> Env {
    let login = [("OS_AUTH_TYPE", "none"), ("OS_ENDPOINT", "http://127.0.0.1:1")];
    login.map(|(name, value)| (name.into(), value.into())).into()
}

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(Path::new("p.toml"), text.into(), &env()).map_err(|error| error.to_string())
}

#[test]
fn a_duration_may_be_written_in_any_usual_way() {
    for value in ["30", "30.0", "'30'", "'30s'", "\"0.5M\"", "'30 seconds'"] {
        let config =
            parse(&format!("{NODES}poll_interval = {value}").replace('\n', "\r\n")).unwrap();
        assert_eq!(config.nodes.unwrap().0.poll_interval, Duration::from_secs(30), "{value}");
    }
}

#[test]
fn an_error_has_its_line_and_its_cure() {
    let router = "[routers]\n[[router]]\nname = 'a'\n";
    for (text, error) in [
        ("[node]".into(), "p.toml:1: unknown key `node`; did you mean `nodes`?"),
        (format!("{NODES}Workers = 2"), "p.toml:3: unknown key `Workers`; did you mean `workers`?"),
        (format!("{NODES}workers = '2'"), "p.toml:3: workers: write a whole number from 1 to 256"),
        (
            format!("{NODES}poll_interval = 'soon'"),
            "p.toml:3: poll_interval: \"soon\" is not a duration",
        ),
        (format!("{NODES}poll_interval = 0"), "p.toml:3: poll_interval: write a duration from"),
        (format!("{NODES}poll_interval = 30s"), "p.toml:3: poll_interval: "),
        (
            format!("{NODES}[nodes.watchdog]\nrestart_command = 'a b'"),
            "p.toml:4: restart_command: write the program",
        ),
        ("\n[nodes]\nendpoint = 'ironic'".into(), "p.toml:2: [nodes]: "),
        (
            "[routers]\nescalate = 'Reboot'".into(),
            "p.toml:2: escalate: unknown value `Reboot`; did you mean `reboot`?",
        ),
        ("[[router]]\nname = 'a'".into(), "p.toml:1: [[router]] does nothing by itself"),
        (router.into(), "p.toml:2: give router a one of `ports`"),
        (
            format!("{router}ports = 'x'"),
            "p.toml:4: ports: invalid type: string \"x\", expected a list in brackets",
        ),
        (
            format!("{router}ports = ['x']\n[[router]]\nname = 'b'\nports = ['x']"),
            "p.toml:5: port x is already router a's",
        ),
        ("operator_group = 'no such group'".into(), "p.toml:1: there is no group"),
    ] {
        let found = parse(&text).unwrap_err();
        assert!(found.starts_with(error), "{found}");
    }
}

#[test]
fn we_never_flood_the_conductor_the_cap_follows_from_ironic_conf() {
    let folder = tempfile::tempdir().unwrap();
    let load = |conductor: &str, nodes: &str| {
        std::fs::write(
            folder.path().join("ironic.conf"),
            format!("[DEFAULT]\nauth_strategy = noauth\n[conductor]\n{conductor}"),
        )
        .unwrap();
        let config = Config::parse(
            &folder.path().join("p.toml"),
            format!("[nodes]\nironic_conf = 'ironic.conf'\n{nodes}"),
            &Env::new(),
        )
        .unwrap();
        (config.nodes.unwrap().0.cap(), config.warnings.len())
    };
    // With 40 workers, 25 deploys at once were safe and 32 jammed the conductor.
    assert_eq!(load("workers_pool_size = 40", ""), (22, 0));
    assert_eq!(load("", ""), (183, 0));
    assert_eq!(load("max_concurrent_deploy = 10", ""), (10, 0));
    assert_eq!(load("workers_pool_size = 3", ""), (1, 0));
    assert_eq!(load("workers_pool_size = 40", "max_in_flight = 30"), (30, 1));
}

#[test]
fn a_damaged_file_never_causes_a_panic() {
    let sample = format!(
        "{NODES}queue = 4 # é\n[routers]\ncooldown = '5m'\n[[router]]\nname = 'é'\nports = ['a', 'b']\n"
    );
    let mut random = fastrand::Rng::with_seed(2);
    let mut refused = 0;
    for _ in 0..3000 {
        let mut text: Vec<char> = sample.chars().collect();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..text.len());
            text[at] = random.choice("[]='\"\n#9-é`.{".chars().collect::<Vec<_>>()).unwrap();
        }
        if let Err(error) = parse(&String::from_iter(text)) {
            assert!(error.starts_with("p.toml:"), "{error}");
            refused += 1;
        }
    }
    assert!(refused > 2000);
}
