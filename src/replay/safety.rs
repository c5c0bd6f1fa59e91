//! Recognizes logged targets that must not be requested.

use percent_encoding::percent_decode_str;

use crate::common::http_client::has_dot_segment;
use crate::common::secret_mask::MASK;
use crate::route::UrlId;

/// Words that name an action. Each also matches as two words, such as `log-out`.
const ACTION_WORDS: [&str; 16] = [
    "activate",
    "add",
    "approve",
    "cancel",
    "confirm",
    "cron",
    "delete",
    "logoff",
    "logout",
    "optout",
    "purge",
    "remove",
    "reset",
    "signout",
    "unsubscribe",
    "verify",
];
/// A segment with more words is treated as a title, such as `how-to-delete-a-branch`.
const MAX_ACTION_WORD_COUNT: usize = 3;
const MIN_TOKEN_LENGTH: usize = 16;
/// Random text changes between digits, lowercase and uppercase about every second character, and a slug rarely does.
const MAX_TOKEN_RUN_LENGTH: usize = 3;

/// Whether a server could resolve the target to a path outside the route, or pass a control character on.
pub fn is_ambiguous_target(url_id: &UrlId) -> bool {
    url_id.path.starts_with("//")
        || has_dot_segment(url_id.path)
        || percent_decode_str(url_id.target).any(|byte| byte.is_ascii_control())
}

/// Whether a path segment or a query value names an action, or looks like a credential or an email address.
pub fn is_sensitive_target(url_id: &UrlId) -> bool {
    let mut query_values = url_id.query.split('&').filter_map(|pair| pair.split_once('=')).map(|(_, value)| value);
    has_sensitive_segment(url_id.path) || query_values.any(has_sensitive_segment)
}

fn has_sensitive_segment(encoded_text: &str) -> bool {
    let text = percent_decode_str(encoded_text).decode_utf8_lossy();
    text.split('/').any(|segment| {
        segment == MASK || is_action(segment) || can_be_email_address(segment) || contains_token(segment)
    })
}

fn is_action(segment: &str) -> bool {
    let stem = segment.split(['.', ';']).next().unwrap_or_default().to_lowercase();
    let words: Vec<_> = stem.split(['-', '_']).filter(|word| !word.is_empty()).collect();
    let mut phrases = words.windows(1).chain(words.windows(2)).map(<[&str]>::concat);
    words.len() <= MAX_ACTION_WORD_COUNT && phrases.any(|phrase| ACTION_WORDS.contains(&phrase.as_str()))
}

/// Also matches `logo@2x.png` and `react@18.2.0`, which the store does not mask: a skipped URL costs only one miss.
fn can_be_email_address(segment: &str) -> bool {
    segment.split_once('@').is_some_and(|(user, domain)| !user.is_empty() && domain.contains('.'))
}

fn contains_token(segment: &str) -> bool {
    let is_long = |text: &&str| text.len() >= MIN_TOKEN_LENGTH;
    let mut words = segment.split(|character: char| !character.is_ascii_alphanumeric()).filter(is_long);
    // A UUID or a base64url token can have separators.
    let is_separator = |character: char| !character.is_ascii_alphanumeric() && !"-_".contains(character);
    let mut compounds = segment.split(is_separator).filter(is_long);
    words.any(|word| word.bytes().any(|byte| byte.is_ascii_digit()) || is_random_text(word))
        || compounds.any(|compound| uuid::Uuid::try_parse(compound).is_ok() || is_random_text(compound))
}

fn is_random_text(text: &str) -> bool {
    let classify_byte = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
    let is_class_change =
        |pair: &&[u8]| pair.iter().all(u8::is_ascii_alphanumeric) && classify_byte(&pair[0]) != classify_byte(&pair[1]);
    let run_count = 1 + text.as_bytes().windows(2).filter(is_class_change).count();
    text.len() <= MAX_TOKEN_RUN_LENGTH * run_count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_and_actions_are_sensitive() {
        let paths = [
            "/accounts/log-out/",
            "/Unsubscribe.php",
            "/newsletter-unsubscribe/12",
            "/delete_post/3",
            "/sign-out-all",
            "/wp-cron.php",
            "/cart/add/3",
            "/index.php?title=A&action=delete",
            "/n?u=ann%40example.com",
            "/n?t=9f86d081884c7d659a2f",
            "/u/ann%40example.com",
            "/r/MQ/c5x1ab-9f86d081884c7d659a2feaa0c55ad015/",
            "/d/67e55044-10b1-426f-9247-bb680e5fe0c8",
            "/l/eyJhbGciOiJIUzI1NiJ9.e30.ZRrHA1JJJW8opsbCGfG_HACGpVUMN_a9IV7pAx_Zmeo",
            "/s/xK3-pQ_zR7vLm-Tb9wYc",
        ];
        for path in paths {
            assert!(is_sensitive_target(&UrlId::parse(path).unwrap()), "{path}");
        }
    }

    #[test]
    fn slugs_are_not_sensitive() {
        let paths = [
            "/",
            "/blog/2026/03/how-to-delete-a-branch-in-git-2-45/",
            "/wiki/List_of_Nobel_laureates_in_Physics",
            "/docs/internationalization/AbstractSingletonFactory.html",
            "/presets/cancellation-policy?page=2&sort=price",
            "/p/iphone-17-pro-256gb-123456",
            "/@ann/%E4%BD%A0%E5%A5%BD%E4%B8%96%E7%95%8C",
        ];
        for path in paths {
            assert!(!is_sensitive_target(&UrlId::parse(path).unwrap()), "{path}");
        }
    }

    #[test]
    fn dot_segments_and_control_characters_are_ambiguous() {
        let is_ambiguous = |id| is_ambiguous_target(&UrlId::parse(id).unwrap());
        for id in ["//other/a", "/a/../b", "/a/%2e%2E%2Fb", "/a/..;/b", "/a/..\\b", "/a%0D%0AX:1", "/a?b=\n"] {
            assert!(is_ambiguous(id), "{id}");
        }
        assert!(!is_ambiguous("/a/..b/c.d?next=../e"));
    }
}
