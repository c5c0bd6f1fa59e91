//! Removes from S3 listings the keys that `object_store` cannot represent, such as `a//b`. One fails the whole listing.

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::path::Path;
use parking_lot::Mutex;
use regex::{Captures, Regex};

static OBJECT_ELEMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)<Contents>.*?<Key>(?<key>[^<]*)</Key>.*?</Contents>").expect("the pattern is valid")
});

/// Clones share the list of removed keys.
#[derive(Debug, Clone, Default)]
pub struct ListingFilter {
    removed_keys: Arc<Mutex<Vec<String>>>,
}

#[derive(Debug)]
struct FilteredClient {
    client: HttpClient,
    filter: ListingFilter,
}

impl ListingFilter {
    pub fn take_removed_keys(&self) -> Vec<String> {
        std::mem::take(&mut self.removed_keys.lock())
    }

    fn remove_invalid_keys(&self, listing: &str) -> String {
        let filter_object = |object: &Captures| {
            let key = &object["key"];
            // XML represents a control character as a character reference.
            let has_control_character =
                ["&#x9;", "&#xA;", "&#xD;", "&#10;", "&#13;"].iter().any(|text| key.contains(text));
            if Path::parse(key).is_ok() && !has_control_character {
                return object[0].to_owned();
            }
            self.removed_keys.lock().push(key.to_owned());
            String::new()
        };
        OBJECT_ELEMENT.replace_all(listing, filter_object).into_owned()
    }
}

impl HttpConnector for ListingFilter {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(FilteredClient { client, filter: self.clone() }))
    }
}

#[async_trait]
impl HttpService for FilteredClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_listing = request.uri().query().is_some_and(|query| query.contains("list-type=2"));
        let response = self.client.execute(request).await?;
        if !is_listing {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let listing = self.filter.remove_invalid_keys(&String::from_utf8_lossy(&body.bytes().await?));
        Ok(HttpResponse::from_parts(head, listing.into()))
    }
}
