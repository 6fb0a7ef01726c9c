//! Checking image URLs and checksum files in advance. Ironic would find a bad one only after it has
//! switched the node off.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ureq::http::{Method, Uri};

use crate::http::{ReadAtMost, Response, Transport};
use crate::limits;
use crate::model::ready::is_http;
use crate::nodes::rules::image_file::{self, START_BYTES};
use crate::text::redact::without_secrets;
use crate::text::some_of;

const TIMEOUT: Duration = Duration::from_secs(3);
const REDIRECTS: usize = 5;

/// What a request needs to know of its images.
#[derive(Debug, Default)]
pub struct Questions {
    /// The addresses and ids of images, kernels and ramdisks.
    pub files: BTreeSet<String>,
    /// The images that have been given no format.
    pub formats: BTreeSet<String>,
    /// The addresses of checksum files, each with the images that it has to list.
    pub checksum_files: BTreeMap<String, BTreeSet<String>>,
    /// The conductor may send a login to image servers, which the agent does not have.
    pub may_have_login: bool,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// The files that Ironic would be refused, each with the status of the answer.
    pub refused: BTreeMap<String, u16>,
    /// The images that begin with a partition table.
    pub raw: BTreeSet<String>,
    /// Whether each address that has answered redirects. Ironic records where that has led.
    pub redirects: BTreeMap<String, bool>,
    /// By checksum file and image. `None` if the file has no line for the image.
    pub sums: BTreeMap<(String, String), Option<String>>,
    /// What got no definite answer, in words.
    pub unchecked: Vec<String>,
}

struct Asker<'a> {
    web: &'a dyn Transport,
    deadline: Instant,
    /// Hosts that have failed to answer. They are not asked again, since each try would time out
    /// too.
    silent_hosts: BTreeSet<String>,
}

impl Questions {
    /// `web` has none of the cloud's credentials. Nothing is asked after the `deadline`.
    pub fn ask(self, web: &dyn Transport, deadline: Instant) -> Findings {
        let mut asker = Asker { web, deadline, silent_hosts: BTreeSet::new() };
        let (mut found, mut unchecked, mut unread) = (Findings::default(), Vec::new(), Vec::new());
        // Ironic takes no answer but 200.
        let mut accept = |url: &String, answer: Option<(Response, Uri)>| {
            match answer.as_ref().map(|(response, _)| response.status().as_u16()) {
                Some(200) => return answer,
                Some(401) if self.may_have_login => unchecked.push(without_secrets(url)),
                Some(status) => drop(found.refused.insert(url.clone(), status)),
                None => unchecked.push(without_secrets(url)),
            }
            None
        };
        // After a redirect, the ramdisk looks for the name of the file that it has led to.
        let mut targets = BTreeMap::new();
        for url in &self.files {
            let Some((_, target)) = accept(url, asker.fetch(Method::HEAD, url, 0)) else {
                continue;
            };
            found.redirects.insert(url.clone(), target != url.as_str());
            targets.insert(url, target);
            if !self.formats.contains(url) {
                continue;
            }
            match asker.fetch(Method::GET, url, START_BYTES) {
                Some((start, _)) if start.status().is_success() => {
                    found.raw.extend(image_file::is_raw(start.body()).then(|| url.clone()));
                }
                _ => unread.push(without_secrets(url)),
            }
        }
        for (url, images) in &self.checksum_files {
            let answer = asker.fetch(Method::GET, url, limits::CHECKSUM_FILE_BYTES);
            let Some((file, _)) = accept(url, answer) else { continue };
            let text = String::from_utf8_lossy(file.body());
            for image in images {
                let after_redirect = || image_file::sum_of(targets.get(image)?.path(), &text);
                let sum = image_file::sum_of(image, &text).or_else(after_redirect);
                found.sums.insert((url.clone(), image.clone()), sum);
            }
        }
        let is_unseen = |url: &&String| {
            is_http(url) && !targets.contains_key(url) && !found.refused.contains_key(*url)
        };
        unread.extend(self.formats.iter().filter(is_unseen).map(|url| without_secrets(url)));
        let list = |urls: &[String]| (!urls.is_empty()).then(|| some_of(urls, urls.len(), 3));
        found.unchecked.extend(list(&unchecked).map(|urls| {
            format!("the agent cannot tell whether {urls} exists, so a wrong address shows only when a node fails")
        }));
        found.unchecked.extend(list(&unread).map(|urls| {
            format!("the agent cannot read the start of {urls}; if that is a raw image, add --image-format raw")
        }));
        found
    }
}

impl Asker<'_> {
    /// The final answer for an HTTP URL, with `bytes` of its body at most, and where redirects have led.
    /// A login in the URL is not ours to send, and a server may hide a file from a caller who has
    /// none, so such a URL is not tried.
    fn fetch(&mut self, method: Method, url: &str, bytes: u64) -> Option<(Response, Uri)> {
        let mut uri: Uri = url.parse().ok()?;
        for _ in 0..=REDIRECTS {
            let (scheme, host) = (uri.scheme_str()?.to_owned(), uri.authority()?.to_string());
            let is_late = Instant::now() >= self.deadline;
            if !scheme.starts_with("http")
                || host.contains('@')
                || self.silent_hosts.contains(&host)
                || is_late
            {
                return None;
            }
            let request = ureq::http::Request::builder().method(&method).uri(&uri);
            let request = request.extension(ReadAtMost(bytes)).body(Vec::new()).ok()?;
            let Ok(response) = self.web.send(request, TIMEOUT) else {
                self.silent_hosts.insert(host);
                return None;
            };
            let location =
                response.headers().get("location").filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Some((response, uri)) };
            let folder = uri.path().rsplit_once('/').map_or("", |(folder, _)| folder);
            uri = match location.to_str().ok()? {
                whole if is_http(whole) => whole.parse(),
                other_host if other_host.starts_with("//") => {
                    format!("{scheme}:{other_host}").parse()
                }
                path if path.starts_with('/') => format!("{scheme}://{host}{path}").parse(),
                name => format!("{scheme}://{host}{folder}/{name}").parse(),
            }
            .ok()?;
        }
        None
    }
}
