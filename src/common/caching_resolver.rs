//! Reuses the result of a name lookup. ureq's own resolver starts a thread and a lookup for every request.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::http::uri::{Authority, Scheme};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

const MAX_LOOKUP_AGE: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Lookup {
    scheme: Option<Scheme>,
    authority: Option<Authority>,
    addresses: ResolvedSocketAddrs,
    time: Instant,
}

#[derive(Debug, Default)]
pub struct CachingResolver {
    last_lookup: Mutex<Option<Lookup>>,
}

impl Resolver for CachingResolver {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        if let Some(lookup) = &*self.last_lookup.lock()
            && lookup.scheme.as_ref() == uri.scheme()
            && lookup.authority.as_ref() == uri.authority()
            && lookup.time.elapsed() < MAX_LOOKUP_AGE
        {
            return Ok(lookup.addresses.clone());
        }
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        *self.last_lookup.lock() = Some(Lookup {
            scheme: uri.scheme().cloned(),
            authority: uri.authority().cloned(),
            addresses: addresses.clone(),
            time: Instant::now(),
        });
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_port(resolver: &CachingResolver, url: &str) -> u16 {
        let timeout = NextTimeout::default();
        resolver.resolve(&url.parse().unwrap(), &Config::default(), timeout).unwrap()[0].port()
    }

    /// Gives the cached address the port 1, which no lookup of these URLs returns.
    fn mark_cached_address(resolver: &CachingResolver, age: Duration) {
        let mut last_lookup = resolver.last_lookup.lock();
        let lookup = last_lookup.as_mut().unwrap();
        lookup.addresses[0].set_port(1);
        lookup.time -= age;
    }

    #[test]
    fn lookup_is_reused_for_same_origin_until_it_expires() {
        for (url, age, expected_port) in [
            ("http://127.0.0.1/other", Duration::ZERO, 1),
            ("http://127.0.0.1/", MAX_LOOKUP_AGE, 80),
            ("https://127.0.0.1/", Duration::ZERO, 443),
            ("http://127.0.0.1:81/", Duration::ZERO, 81),
        ] {
            let resolver = CachingResolver::default();
            assert_eq!(resolve_port(&resolver, "http://127.0.0.1/"), 80);
            mark_cached_address(&resolver, age);
            assert_eq!(resolve_port(&resolver, url), expected_port, "{url}");
        }
    }
}
