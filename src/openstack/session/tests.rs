use std::thread;

use serde_json::json;

use super::*;
use crate::http::Request;

const PASSWORD: &str = "AUTH_URL=http://keystone.test USERNAME=me PASSWORD=hunter2 \
    DOMAIN_NAME=Default PROJECT_NAME=mine REGION_NAME=north";
const APPLICATION: &str = "AUTH_URL=http://keystone.test APPLICATION_CREDENTIAL_ID=a APPLICATION_CREDENTIAL_SECRET=hunter2";

/// Keystone, and services that take any token numbered above `revoked`.
struct Fake {
    seen: Vec<Request>,
    logins: u32,
    revoked: u32,
    login_status: u16,
    token: Value,
    /// Answers by URL. Keystone's other paths are forbidden.
    pages: Value,
}

impl Transport for Mutex<Fake> {
    fn send(&self, request: Request, _: Duration) -> Result<Response, NoAnswer> {
        let mut fake = lock(self);
        let (url, head) = (request.uri().to_string(), ureq::http::Response::builder());
        let token =
            request.headers().get("x-auth-token").and_then(|it| it.to_str().ok()?.parse().ok());
        let (head, body) = if url == "http://keystone.test/v3/auth/tokens" {
            fake.logins += 1;
            let head = head.status(fake.login_status).header("x-subject-token", fake.logins);
            (head, json!({ "token": fake.token, "echo": String::from_utf8_lossy(request.body()) }))
        } else if token.is_some_and(|token: u32| token <= fake.revoked) {
            (head.status(401), Value::Null)
        } else if url.contains("keystone") && fake.pages[&url].is_null() {
            (head.status(403), Value::Null)
        } else {
            let head = head.header("date", "Fri, 02 Jan 2026 03:04:05 GMT");
            let head = head.header("openstack-api-version", "compute 2.1");
            (head.header("x-openstack-request-id", "req-1"), fake.pages[&url].clone())
        };
        fake.seen.push(request);
        Ok(head.body(body.to_string().into_bytes()).unwrap())
    }
}

/// A session for the given `OS_*` variables, less their prefix. Its tokens date from 2001.
fn session(variables: &str) -> (Session, Arc<Mutex<Fake>>) {
    let at =
        |interface, region, url| json!({ "interface": interface, "region_id": region, "url": url });
    let token = json!({
        "issued_at": "2001-01-01T00:00:00.000000Z",
        "expires_at": "2001-01-01T01:00:00.000000Z",
        "user": { "id": "u" }, "project": { "id": "p" }, "roles": [{ "name": "member" }],
        "catalog": [
            { "type": "baremetal", "endpoints": [at("public", "north", "http://ironic.test/v1/")] },
            { "type": "network", "endpoints": [at("internal", "north", "http://neutron.test/v2.0")] },
            { "type": "compute", "endpoints": [
                at("public", "south", "http://south.test/v2.1"),
                at("public", "north", "http://nova.test/v2.1"),
            ] },
        ],
    });
    let fake = Fake {
        seen: Vec::new(),
        logins: 0,
        revoked: 0,
        login_status: 201,
        token,
        pages: json!({}),
    };
    let fake = Arc::new(Mutex::new(fake));
    let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    let env = pairs.map(|(name, value)| (format!("OS_{name}"), value.into())).collect();
    (Session::over(Cloud::find(None, None, &env).unwrap(), fake.clone()), fake)
}

fn get(session: &Session) -> Result<Reply, NoAnswer> {
    session.call(Service::Baremetal, &keystone_call(Method::GET, "/v1/nodes?limit=1".into(), None))
}

fn last_login(fake: &Mutex<Fake>) -> Value {
    let fake = lock(fake);
    let login = fake.seen.iter().rfind(|request| request.method() == Method::POST).unwrap();
    serde_json::from_slice::<Value>(login.body()).unwrap()["auth"].take()
}

#[track_caller]
fn assert_not_sent<T: std::fmt::Debug>(outcome: Result<T, NoAnswer>, words: &str) {
    let Err(NoAnswer::NotSent(why)) = outcome else { panic!("{outcome:?}") };
    assert!(why.contains(words) && !why.contains("hunter2"), "{why}");
}

#[test]
fn many_threads_share_one_lazy_login() {
    let (session, fake) = session(PASSWORD);
    let crowd = || {
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(get(&session).unwrap().status, 200));
            }
        })
    };
    assert_eq!(lock(&fake).logins, 0);
    crowd();
    assert_eq!(lock(&fake).logins, 1);
    lock(&fake).revoked = 1;
    crowd();
    assert_eq!(lock(&fake).logins, 2);

    let reply = get(&session).unwrap();
    assert_eq!(
        (reply.request_id.as_deref(), reply.date),
        (Some("req-1"), "2026-01-02T03:04:05Z".parse().ok())
    );
    let last = lock(&fake).seen.pop().unwrap();
    assert_eq!(last.uri(), "http://ironic.test/v1/nodes?limit=1");
    assert_eq!(last.headers()["user-agent"], USER_AGENT);
}

#[test]
fn each_kind_of_login_sends_what_keystone_expects() {
    let domain = json!({ "name": "Default" });
    for (variables, method, proof, scope) in [
        (
            PASSWORD,
            "password",
            json!({ "user": { "name": "me", "domain": domain, "password": "hunter2" } }),
            json!({ "project": { "name": "mine", "domain": domain } }),
        ),
        (
            APPLICATION,
            "application_credential",
            json!({ "id": "a", "secret": "hunter2" }),
            Value::Null,
        ),
        (
            "AUTH_TYPE=token AUTH_URL=http://keystone.test/v3/ TOKEN=t SYSTEM_SCOPE=all",
            "token",
            json!({ "id": "t" }),
            json!({ "system": { "all": true } }),
        ),
    ] {
        let (session, fake) = session(variables);
        let identity = Identity {
            user_id: Some("u".into()),
            project_id: Some("p".into()),
            roles: vec!["member".into()],
        };
        assert_eq!(session.identity(), Ok(identity));
        assert_eq!(last_login(&fake)["identity"], json!({ "methods": [method], method: proof }));
        assert_eq!(last_login(&fake)["scope"], scope);
    }
}

#[test]
fn without_keystone_the_proof_goes_straight_to_the_service() {
    for (variables, proof) in [
        ("none", [None, None]),
        ("http_basic USERNAME=a PASSWORD=b", [Some("Basic YTpi"), None]),
        ("admin_token TOKEN=t", [None, Some("t")]),
    ] {
        let (session, fake) =
            session(&format!("ENDPOINT=http://ironic.test AUTH_TYPE={variables}"));
        assert_eq!(
            (get(&session).unwrap().status, session.identity()),
            (200, Ok(Identity::default()))
        );
        let [request] = &lock(&fake).seen[..] else { panic!("more than one request") };
        let sent = ["authorization", "x-auth-token"]
            .map(|name| request.headers().get(name)?.to_str().ok());
        assert_eq!(sent, proof);
    }
    assert_not_sent(get(&session("AUTH_TYPE=none").0), "set baremetal_endpoint_override");
}

#[test]
fn an_address_follows_region_interface_and_override() {
    let endpoint = |more, service| session(&format!("{PASSWORD} {more}")).0.endpoint(service);
    assert_eq!(endpoint("", Service::Compute).unwrap(), "http://nova.test/v2.1");
    assert_eq!(
        endpoint("INTERFACE=admin,internal", Service::Network).unwrap(),
        "http://neutron.test"
    );
    assert_eq!(
        endpoint("NETWORK_ENDPOINT_OVERRIDE=http://b.test/v2.0/", Service::Network).unwrap(),
        "http://b.test"
    );
    assert_not_sent(endpoint("", Service::Network), "the catalogue lists internal in north");
    assert_not_sent(endpoint("REGION_NAME=", Service::Compute), "several regions");
}

#[test]
fn a_token_is_renewed_early_and_serves_on_if_that_fails() {
    let (session, fake) = session(PASSWORD);
    lock(&fake).token["expires_at"] = json!("2001-01-01T00:01:40Z");
    let age =
        |seconds| lock(&session.state).token.as_mut().unwrap().1 -= Duration::from_secs(seconds);
    get(&session).unwrap();
    age(91);
    get(&session).unwrap();
    assert_eq!(lock(&fake).logins, 2);
    lock(&fake).login_status = 503;
    age(91);
    assert_eq!(get(&session).unwrap().status, 200);
    age(10);
    assert_not_sent(get(&session), "503");
}

#[test]
fn a_refused_login_is_retried_ever_more_rarely() {
    let (mut session, fake) = session(PASSWORD);
    lock(&fake).login_status = 401;
    session.pauses = true;
    for (logins, seconds) in [(1, 15), (2, 30), (3, 60)] {
        (0..5).for_each(|_| assert_not_sent(get(&session), "refused the login"));
        assert_eq!(
            (lock(&fake).logins, lock(&session.state).refusal_pause.as_secs()),
            (logins, seconds)
        );
        lock(&session.state).failure.as_mut().unwrap().1 = Instant::now();
    }
    lock(&fake).login_status = 201;
    assert_eq!(get(&session).unwrap().status, 200);
}

#[test]
fn a_simulated_session_does_not_pause() {
    let (session, fake) = session(PASSWORD);
    lock(&fake).login_status = 400;
    assert_not_sent(get(&session), "400");
    lock(&fake).login_status = 201;
    assert_eq!(get(&session).unwrap().status, 200);
}

#[test]
fn a_service_that_takes_no_token_does_not_flood_keystone() {
    let (mut session, fake) = session(PASSWORD);
    session.pauses = true;
    lock(&fake).revoked = u32::MAX;
    (0..5).for_each(|_| assert_eq!(get(&session).unwrap().status, 401));
    assert_eq!(lock(&fake).logins, 2);
}

#[test]
fn an_unscoped_token_or_a_missing_password_is_an_error() {
    let (unscoped, fake) = session(PASSWORD);
    lock(&fake).token["project"].take();
    assert_not_sent(get(&unscoped), "unscoped");
    let (bare, fake) = session(&format!("{PASSWORD} PASSWORD="));
    assert_not_sent(get(&bare), "password is missing");
    assert!(lock(&fake).seen.is_empty());
}

#[test]
fn projects_are_found_by_name_or_id_and_remembered() {
    let (session, fake) = session(PASSWORD);
    let project = |id, name| json!({ "id": id, "name": name, "domain_id": "d" });
    lock(&fake).pages = json!({
        "http://keystone.test/v3/projects?name=twin": { "projects": [project("1", "twin"), project("2", "twin")] },
        "http://keystone.test/v3/projects/3": { "project": project("3", "far") },
        "http://keystone.test/v3/auth/projects": { "projects": [project("p", "mine")] },
    });
    assert_not_sent(session.project_id("twin"), "1 in domain d, 2 in domain d");
    assert_not_sent(session.project_id("other"), "no project other");
    assert_eq!(session.project_id("3").unwrap(), "3");
    assert_eq!(session.project_id("mine").unwrap(), "p");
    lock(&fake).pages = json!({});
    assert_eq!(session.project_id("mine").unwrap(), "p");
}

#[test]
fn a_password_can_be_rescoped_and_an_application_credential_cannot() {
    let (password, fake) = session(PASSWORD);
    get(&password.rescoped("q")).unwrap();
    assert_eq!(last_login(&fake)["scope"], json!({ "project": { "id": "q" } }));
    assert_not_sent(get(&session(APPLICATION).0.rescoped("q")), "only in its own project");
}

#[test]
fn a_service_has_its_own_region_type_and_name() {
    let endpoint = |more| {
        let (session, fake) = session(&format!("{PASSWORD} {more}"));
        let at = |url| json!([{ "interface": "public", "region_id": "north", "url": url }]);
        lock(&fake).token["catalog"][0] =
            json!({ "type": "compute", "name": "a", "endpoints": at("http://a.test/v2.1") });
        lock(&fake).token["catalog"][1] =
            json!({ "type": "other", "endpoints": at("http://b.test/v2.1") });
        session.endpoint(Service::Compute).unwrap()
    };
    assert_eq!(endpoint(""), "http://a.test/v2.1");
    assert_eq!(endpoint("COMPUTE_REGION_NAME=south"), "http://south.test/v2.1");
    assert_eq!(endpoint("COMPUTE_SERVICE_TYPE=other"), "http://b.test/v2.1");
    assert_eq!(endpoint("COMPUTE_SERVICE_NAME=nova"), "http://nova.test/v2.1");
}

#[test]
fn novas_version_is_discovered_once_and_on_the_listed_host() {
    let nova = |path| {
        session(&format!("{PASSWORD} COMPUTE_ENDPOINT_OVERRIDE=http://nova.test/compute{path}"))
    };
    for path in ["", "/v2", "/v2/0123abcd"] {
        let (session, fake) = nova(path);
        let links = json!([{ "rel": "self", "href": "http://inside.test/compute/v2.1/" }]);
        lock(&fake).pages["http://nova.test/compute/"] =
            json!({ "versions": [{ "id": "v2.0" }, { "id": "v2.1", "links": links }] });
        for _ in 0..2 {
            assert_eq!(
                session.endpoint(Service::Compute).unwrap(),
                "http://nova.test/compute/v2.1"
            );
        }
        assert_eq!(lock(&fake).seen.len(), 2, "one login and one look-up");
    }
    assert_not_sent(nova("/v2").0.endpoint(Service::Compute), "listed no v2.1");
}

#[test]
fn an_answer_of_nova_in_another_version_is_not_used() {
    let ask = |version: &str| {
        let mut call = keystone_call(Method::GET, "/servers".into(), None);
        call.headers.push(("openstack-api-version", version.into()));
        session(PASSWORD).0.call(Service::Compute, &call)
    };
    assert!(ask("compute 2.1").is_ok());
    assert!(ask("compute 2.53").unwrap_err().to_string().contains("answered as compute 2.1"));
}
