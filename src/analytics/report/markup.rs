//! Cards and tables. maud escapes all interpolated text.

use maud::{Markup, html};

/// Replaces control characters, which maud does not escape. Use it for text from logs, the job and the store.
pub fn render_text(text: &str) -> Markup {
    html! { (text.replace(char::is_control, "\u{FFFD}")) }
}

pub fn render_card(title: &str, description: &str, content: Markup) -> Markup {
    html! {
        section {
            h3 { (title) }
            p { (description) }
            (content)
        }
    }
}

pub fn render_empty_card(title: &str, description: &str) -> Markup {
    render_card(title, description, html! {})
}

pub fn render_header_row(column_names: &[&str]) -> Markup {
    html! {
        tr { @for name in column_names { th { (name) } } }
    }
}

/// Renders a table with one row for each name and value.
pub fn render_facts(facts: &[(&str, String)]) -> Markup {
    html! {
        table { @for (name, value) in facts { tr { th { (name) } td { (value) } } } }
    }
}
