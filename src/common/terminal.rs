//! The characters that make a terminal do something other than print them.

/// Includes newlines, and Unicode's bidirectional embeddings, overrides and isolates.
pub fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the control characters that JSON allows in a string. The result parses to the same value.
pub fn escape_json_controls(json: String) -> String {
    let needs_escape = |character: char| character >= '\u{7F}' && is_terminal_control(character);
    if !json.contains(needs_escape) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if needs_escape(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}
