//! Recognizes the requests that preheat made itself. Counting them would make each plan reinforce itself.

use std::sync::LazyLock;

use bstr::ByteSlice;
use memchr::memmem::Finder;

use crate::common::event::Event;
use crate::common::http_client::USER_AGENT_PRODUCT;

static PRODUCT_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(USER_AGENT_PRODUCT));

/// One vectorized search for each block, so that the records of other blocks need no check.
pub(super) fn may_contain_own_request(block: &[u8]) -> bool {
    PRODUCT_FINDER.find(block).is_some()
}

/// Searches the whole record, because not every format extracts the user agent. A match inside a URL does not count.
#[cold]
pub(super) fn is_own_request(record: &[u8], event: &Event) -> bool {
    let starts_path_segment = |offset: usize| record[..offset].ends_with(b"/");
    PRODUCT_FINDER.find_iter(record).any(|offset| !starts_path_segment(offset))
        && !event.path.contains_str(USER_AGENT_PRODUCT)
        && !event.query.contains_str(USER_AGENT_PRODUCT)
}
