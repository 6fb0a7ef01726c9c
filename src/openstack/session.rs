//! Calls to a cloud's services, with logging in and finding their addresses taken care of.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::fmt::rfc2822::DateTimeParser;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;

use super::discovery::{self, Address};
pub use super::keystone::Identity;
use super::keystone::{self, Item, Token};
use crate::bounds::lock;
use crate::credentials::{self, Auth, Cloud, Login, Owned, Scope, Service};
use crate::http::client::{Client, USER_AGENT};
use crate::http::{Method, NoAnswer, Response, Transport};
use crate::limits::{KEYSTONE_TIMEOUT, LOGIN_PAUSE, REFUSED_LOGIN_PAUSE};
use crate::text::printable;
use crate::time::Time;

/// Has no `Debug`, since a body may hold a config drive.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    /// With its query, and relative to [`Session::endpoint`].
    pub path: String,
    pub headers: Vec<(&'static str, String)>,
    pub body: Option<Value>,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: u16,
    pub request_id: Option<String>,
    /// The server's clock.
    pub date: Option<Time>,
    pub body: Vec<u8>,
}

pub struct Session {
    cloud: Cloud,
    transport: Arc<dyn Transport>,
    /// Whether a failed login delays the next one.
    pauses: bool,
    /// Locked for the length of a login, so that there is one at a time.
    state: Mutex<State>,
    /// Project ids, by the names that the configuration has for them.
    projects: Mutex<BTreeMap<String, String>>,
    /// Nova's address as it is listed, and the address of v2.1 that was discovered from it.
    nova: Mutex<Option<(String, String)>>,
}

#[derive(Default)]
struct State {
    /// With the moment at which it was asked for.
    token: Option<(Arc<Token>, Instant)>,
    /// Why the last login failed, and when the next may be tried.
    failure: Option<(String, Instant)>,
    /// The pause after the last refused login. It doubles with each refusal.
    refusal_pause: Duration,
    /// When a service last rejected even a new token.
    new_token_refused_at: Option<Instant>,
}

impl Session {
    /// Reads and checks the cloud's TLS files. Nothing is sent until the first call.
    pub fn connect(cloud: Cloud) -> Result<Self, credentials::Error> {
        let client = Client::new(&cloud.tls, cloud.proxies.clone())
            .map_err(|why| credentials::Error::new(format!("cloud {}", cloud.name), why))?;
        Ok(Self { pauses: true, ..Self::over(cloud, Arc::new(client)) })
    }

    /// A session that does not pause after a failed login, so that it suits a simulated clock.
    pub fn over(cloud: Cloud, transport: Arc<dyn Transport>) -> Self {
        Self {
            cloud,
            transport,
            pauses: false,
            state: Mutex::default(),
            projects: Mutex::default(),
            nova: Mutex::default(),
        }
    }

    /// See [`Cloud::place`].
    pub fn place(&self) -> u64 {
        self.cloud.place()
    }

    pub fn wrap(&mut self, around: impl FnOnce(Arc<dyn Transport>) -> Arc<dyn Transport>) {
        self.transport = around(Arc::clone(&self.transport));
    }

    /// The same login, scoped to another project.
    pub fn rescoped(&self, project_id: &str) -> Self {
        let mut cloud = self.cloud.clone();
        if let Auth::Keystone(login) = &mut cloud.auth {
            login.scope = Some(Scope::Project(Owned::Id(project_id.into())));
        }
        Self { pauses: self.pauses, ..Self::over(cloud, self.transport.clone()) }
    }

    pub fn call(&self, service: Service, call: &Call) -> Result<Reply, NoAnswer> {
        let response = self.authenticated(&self.endpoint(service)?, call)?;
        let header = |name| response.headers().get(name)?.to_str().ok();
        let version = "openstack-api-version";
        if service == Service::Compute
            && response.status().is_success()
            && let Some((_, asked)) = call.headers.iter().find(|(name, _)| *name == version)
            && let Some(answered) = header(version)
            && answered != asked
        {
            return Err(NoAnswer::Lost(printable(&format!(
                "Nova answered as {answered}, and not as {asked}; check that no proxy drops the header {version}"
            ))));
        }
        let date = header("date").and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
        Ok(Reply {
            status: response.status().as_u16(),
            request_id: header("x-openstack-request-id").map(printable),
            date: date.map(Time::from),
            body: response.into_body(),
        })
    }

    /// The service's root with no trailing slash: Ironic's without `/v1`, Neutron's without
    /// `/v2.0`, and Nova's with `/v2.1`.
    pub fn endpoint(&self, service: Service) -> Result<String, NoAnswer> {
        let url = match (self.cloud.overrides.get(&service), self.login()) {
            (Some(url), _) => url.clone(),
            (None, Some(login)) => {
                self.token(login)?.endpoint(service, &self.cloud).map_err(NoAnswer::NotSent)?
            }
            (None, None) => {
                let (name, kind) = (&self.cloud.name, service.kind());
                let why = format!(
                    "cloud {name} has no address for {service}; set {kind}_endpoint_override"
                );
                return Err(NoAnswer::NotSent(why));
            }
        };
        let version = match service {
            Service::Baremetal => "/v1",
            Service::Network => "/v2.0",
            Service::Compute => return self.discover_nova(url),
        };
        Ok(url.strip_suffix(version).unwrap_or(&url).into())
    }

    fn discover_nova(&self, listed: String) -> Result<String, NoAnswer> {
        let address = discovery::classify(&listed);
        let root = match address {
            Address::Current => return Ok(listed),
            Address::Legacy(root) => root,
            Address::Unversioned => &listed,
        };
        if let Some((known, found)) = &*lock(&self.nova)
            && *known == listed
        {
            return Ok(found.clone());
        }
        // Whatever happens to this request, the caller's own has not been sent.
        let response = self
            .authenticated(root, &keystone_call(Method::GET, "/".into(), None))
            .map_err(|why| NoAnswer::NotSent(why.to_string()))?;
        let status = response.status();
        let found = match discovery::current_address(root, response.body()) {
            Some(found) => found,
            // A proxy may serve the API itself at an address with no version. That is not
            // remembered, since a proxy may also answer 404 while Nova restarts.
            None if address == Address::Unversioned && matches!(status.as_u16(), 200 | 404) => {
                return Ok(listed);
            }
            None => {
                return Err(NoAnswer::NotSent(format!(
                    "Nova at {root} answered {status} and listed no v2.1; set compute_endpoint_override to an address that ends in /v2.1"
                )));
            }
        };
        *lock(&self.nova) = Some((listed, found.clone()));
        Ok(found)
    }

    /// Adds to the message of a refused login the character that may be the cause.
    pub fn with_stray_character(&self, refusal: String) -> String {
        match &self.cloud.stray_character {
            Some(stray) => format!("{refusal} ({stray})"),
            None => refusal,
        }
    }

    /// Whether calls go out with no credentials at all.
    pub fn is_anonymous(&self) -> bool {
        self.cloud.auth == Auth::None
    }

    pub fn identity(&self) -> Result<Identity, NoAnswer> {
        self.login().map_or(Ok(Identity::default()), |login| Ok(self.token(login)?.identity()))
    }

    /// Without Keystone there are no names, and `name_or_id` is taken for an id.
    pub fn project_id(&self, name_or_id: &str) -> Result<String, NoAnswer> {
        let Some(login) = self.login() else { return Ok(name_or_id.into()) };
        if let Some(id) = lock(&self.projects).get(name_or_id) {
            return Ok(id.clone());
        }
        let problem = match &self.find_projects(login, name_or_id)?[..] {
            [project] => {
                lock(&self.projects).insert(name_or_id.into(), project.id.clone());
                return Ok(project.id.clone());
            }
            [] => format!("these credentials can see no project {name_or_id}"),
            several => {
                let describe = |project: &Item| {
                    format!(
                        "{} in domain {}",
                        project.id,
                        project.domain_id.as_deref().unwrap_or("?")
                    )
                };
                let list: Vec<_> = several.iter().map(describe).collect();
                format!("several projects are called {name_or_id}; use an id: {}", list.join(", "))
            }
        };
        Err(NoAnswer::NotSent(printable(&problem)))
    }

    fn find_projects(&self, login: &Login, wanted: &str) -> Result<Vec<Item>, NoAnswer> {
        #[derive(Deserialize)]
        struct Found {
            project: Option<Item>,
            projects: Option<Vec<Item>>,
        }
        let escaped = utf8_percent_encode(wanted, NON_ALPHANUMERIC);
        // The last is for users who may not list projects, but only those that they belong to.
        for path in [
            format!("/projects?name={escaped}"),
            format!("/projects/{escaped}"),
            "/auth/projects".into(),
        ] {
            let response =
                self.authenticated(&login.url, &keystone_call(Method::GET, path, None))?;
            let found =
                match (response.status().as_u16(), super::rest::parse_answer(response.body())) {
                    (200, Some(Found { project, projects })) => {
                        projects.into_iter().flatten().chain(project)
                    }
                    (403 | 404, _) => continue,
                    (status, _) => {
                        let why = format!("Keystone answered {status} without a list of projects");
                        return Err(NoAnswer::NotSent(why));
                    }
                };
            let same =
                |project: &Item| project.id == wanted || project.name.eq_ignore_ascii_case(wanted);
            let matches: Vec<_> = found.filter(same).collect();
            if !matches.is_empty() {
                return Ok(matches);
            }
        }
        Ok(Vec::new())
    }

    fn login(&self) -> Option<&Login> {
        if let Auth::Keystone(login) = &self.cloud.auth { Some(login) } else { None }
    }

    fn authenticated(&self, root: &str, call: &Call) -> Result<Response, NoAnswer> {
        let with_token = |token: &str| self.send(root, call, Some(("x-auth-token", token)));
        let login = match &self.cloud.auth {
            Auth::Keystone(login) => login,
            Auth::None => return self.send(root, call, None),
            Auth::Fixed(token) => return with_token(token.expose()),
            Auth::Basic { user, password } => {
                let pair = BASE64_STANDARD.encode(format!("{user}:{}", password.expose()));
                return self.send(root, call, Some(("authorization", &format!("Basic {pair}"))));
            }
        };
        let token = self.token(login)?;
        let response = with_token(token.value.expose())?;
        if response.status() != 401 || !self.discard(&token) {
            return Ok(response);
        }
        // A 401 comes before the service has looked at the request, so repeating it is safe.
        let response = with_token(self.token(login)?.value.expose())?;
        if response.status() == 401 && self.pauses {
            lock(&self.state).new_token_refused_at = Some(Instant::now());
        }
        Ok(response)
    }

    /// Forgets a token that was rejected, unless a new one was rejected a moment ago too.
    fn discard(&self, token: &Arc<Token>) -> bool {
        let mut state = lock(&self.state);
        if state.new_token_refused_at.is_some_and(|since| since.elapsed() < REFUSED_LOGIN_PAUSE.0) {
            return false;
        }
        // Another thread may have replaced it already.
        state.token.take_if(|(current, _)| Arc::ptr_eq(current, token));
        true
    }

    /// A token, renewed when a tenth of its life is left. If that fails, the old one is used until it expires.
    fn token(&self, login: &Login) -> Result<Arc<Token>, NoAnswer> {
        let mut state = lock(&self.state);
        let within = |state: &State, tenths| {
            let (token, since) = state.token.as_ref()?;
            (since.elapsed() < token.lifetime() / 10 * tenths).then(|| token.clone())
        };
        if let Some(token) = within(&state, 9) {
            return Ok(token);
        }
        let outcome = match &state.failure {
            Some((why, until)) if self.pauses && Instant::now() < *until => Err(why.clone()),
            _ => self.log_in(login, &mut state),
        };
        outcome.or_else(|why| within(&state, 10).ok_or(NoAnswer::NotSent(why)))
    }

    fn log_in(&self, login: &Login, state: &mut State) -> Result<Arc<Token>, String> {
        let asked = Instant::now();
        let mut pause = LOGIN_PAUSE;
        let outcome = keystone::request(login).map_err(String::from).and_then(|body| {
            let call = keystone_call(Method::POST, "/auth/tokens".into(), Some(body));
            let response = self.send(&login.url, &call, None).map_err(|why| why.to_string())?;
            if keystone::refused(&response) {
                state.refusal_pause =
                    (state.refusal_pause * 2).clamp(REFUSED_LOGIN_PAUSE.0, REFUSED_LOGIN_PAUSE.1);
                pause = state.refusal_pause;
                return Token::read(&response).map_err(|why| self.with_stray_character(why));
            }
            Token::read(&response)
        });
        match outcome {
            Ok(token) => {
                let token = Arc::new(token);
                *state = State { token: Some((token.clone(), asked)), ..State::default() };
                Ok(token)
            }
            Err(why) => {
                let why = format!("cannot log in to Keystone at {}: {why}", login.url);
                state.failure = Some((why.clone(), Instant::now() + pause));
                Err(why)
            }
        }
    }

    fn send(
        &self,
        root: &str,
        call: &Call,
        proof: Option<(&str, &str)>,
    ) -> Result<Response, NoAnswer> {
        let slash = if call.path.starts_with('/') { "" } else { "/" };
        let (method, url) = (&call.method, format!("{root}{slash}{}", call.path));
        let usual = [("user-agent", USER_AGENT), ("accept", "application/json")];
        let usual = usual
            .into_iter()
            .chain(call.body.as_ref().map(|_| ("content-type", "application/json")));
        let mut request = ureq::http::Request::builder().method(method).uri(&url);
        let given = |name: &str| call.headers.iter().any(|(own, _)| own.eq_ignore_ascii_case(name));
        let own = call.headers.iter().map(|(name, value)| (*name, value.as_str()));
        for (name, value) in usual.filter(|(name, _)| !given(name)).chain(own).chain(proof) {
            request = request.header(name, value);
        }
        let body = call.body.as_ref().map(|body| body.to_string().into_bytes());
        let request = request.body(body.unwrap_or_default()).map_err(|why| {
            NoAnswer::NotSent(printable(&format!("cannot form a request for {url}: {why}")))
        })?;
        let started = Instant::now();
        let outcome = self.transport.send(request, call.timeout);
        let millis = started.elapsed().as_millis();
        match &outcome {
            Ok(response) => log::debug!("{method} {url}: {} in {millis} ms", response.status()),
            Err(why) => log::debug!("{method} {url}: {why}"),
        }
        outcome
    }
}

fn keystone_call(method: Method, path: String, body: Option<Value>) -> Call {
    Call { method, path, headers: Vec::new(), body, timeout: KEYSTONE_TIMEOUT }
}

#[cfg(test)]
mod tests;
