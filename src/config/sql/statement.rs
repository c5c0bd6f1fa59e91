//! Splits SQL into text and parameters, by the tokens of one dialect.

use std::ops::Range;

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Token, Tokenizer, Whitespace};

use super::SqlDialect;

#[derive(Debug, Clone, PartialEq)]
pub enum SqlFragment {
    Text(String),
    /// `:name`, which takes one value.
    ScalarParameter(String),
    /// The whole of `IN (:name)` or `= ANY(:name)`, which takes a batch of values.
    ListParameter(String),
}

#[derive(Debug, Clone, Default)]
pub struct Statement {
    pub fragments: Vec<SqlFragment>,
    /// A row limit would apply to a whole batch, so such a statement takes one id at a time.
    has_row_limit: bool,
}

struct SourceToken {
    token: Token,
    /// In bytes of the SQL text.
    range: Range<usize>,
}

/// A parameter, and the number of tokens that it replaces.
struct ParameterMatch {
    fragment: SqlFragment,
    token_count: usize,
}

impl Statement {
    pub(super) fn parse(text: &str, dialect: SqlDialect) -> Result<Statement, String> {
        let mut tokens = tokenize_sql(text, dialect)?;
        let text = erase_line_comments(text, &tokens);
        tokens.retain(|source| !matches!(source.token, Token::Whitespace(_)));
        let is_terminator = |source: &SourceToken| source.token == Token::SemiColon;
        let (tokens, terminators) = tokens.split_at(tokens.iter().position(is_terminator).unwrap_or(tokens.len()));
        if !terminators.iter().all(is_terminator) {
            return Err("the SQL must be one statement".into());
        }
        let end_offset = terminators.first().map_or(text.len(), |terminator| terminator.range.start);
        Ok(Statement::from_tokens(&text[..end_offset], tokens))
    }

    /// `tokens` contains no whitespace or comments.
    fn from_tokens(text: &str, tokens: &[SourceToken]) -> Statement {
        let mut statement = Statement::default();
        let mut text_offset = 0;
        let mut bracket_depth = 0;
        let mut index = 0;
        while index < tokens.len() {
            let (preceding, remaining) = tokens.split_at(index);
            let is_slice = bracket_depth > 0 && is_slice_separator(preceding, &remaining[0]);
            let parameter = match_list_parameter(preceding, remaining).or_else(|| match_scalar_parameter(remaining));
            if !is_slice && let Some(parameter) = parameter {
                statement.fragments.push(SqlFragment::Text(text[text_offset..remaining[0].range.start].into()));
                statement.fragments.push(parameter.fragment);
                text_offset = remaining[parameter.token_count - 1].range.end;
                index += parameter.token_count;
                continue;
            }
            match remaining[0].token {
                Token::LBracket => bracket_depth += 1,
                Token::RBracket => bracket_depth -= 1,
                _ => statement.has_row_limit |= starts_with_row_limit(remaining),
            }
            index += 1;
        }
        statement.fragments.push(SqlFragment::Text(text[text_offset..].into()));
        statement
    }

    /// Returns the name of each parameter, once for each occurrence.
    pub fn get_parameter_names(&self) -> impl Iterator<Item = &str> {
        self.fragments.iter().filter_map(|fragment| match fragment {
            SqlFragment::ScalarParameter(name) | SqlFragment::ListParameter(name) => Some(name.as_str()),
            SqlFragment::Text(_) => None,
        })
    }

    /// Whether one query can take many values of the parameter `name`.
    pub fn is_batchable(&self, name: &str) -> bool {
        !self.has_row_limit
            && self.fragments.contains(&SqlFragment::ListParameter(name.into()))
            && !self.fragments.contains(&SqlFragment::ScalarParameter(name.into()))
    }
}

fn tokenize_sql(text: &str, dialect: SqlDialect) -> Result<Vec<SourceToken>, String> {
    // The tokenizer expands MySQL's `/*! … */` into tokens with wrong locations. A plain comment has the same length.
    let text = text.replace("/*!", "/* ");
    let mut tokenizer = Tokenizer::new(dialect.to_parser_dialect(), &text).with_unescape(false);
    let tokens = tokenizer.tokenize_with_location().map_err(|error| format!("cannot tokenize the SQL: {error}"))?;

    // Tokens are contiguous, and their locations count lines and characters.
    let mut source_tokens = Vec::with_capacity(tokens.len());
    let mut characters = text.chars();
    let mut location = Location::new(1, 1);
    for token in tokens {
        let start_offset = text.len() - characters.as_str().len();
        while location < token.span.end
            && let Some(character) = characters.next()
        {
            location = match character {
                '\n' => Location::new(location.line + 1, 1),
                _ => Location::new(location.line, location.column + 1),
            };
        }
        let end_offset = text.len() - characters.as_str().len();
        source_tokens.push(SourceToken { token: token.token, range: start_offset..end_offset });
    }
    Ok(source_tokens)
}

/// Replaces line comments with spaces, so that no driver takes a `?` or `:name` in one for a placeholder. Block
/// comments stay, because they can hold optimizer hints.
fn erase_line_comments(text: &str, tokens: &[SourceToken]) -> String {
    let mut text = text.to_owned();
    for source in tokens {
        if let Token::Whitespace(Whitespace::SingleLineComment { .. }) = source.token {
            text.replace_range(source.range.clone(), &" ".repeat(source.range.len()));
        }
    }
    text
}

fn get_keyword(source: &SourceToken) -> Keyword {
    match &source.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

fn starts_with_row_limit(tokens: &[SourceToken]) -> bool {
    match tokens {
        [first, ..] if get_keyword(first) == Keyword::LIMIT => true,
        [first, second, ..] if get_keyword(first) == Keyword::FETCH => {
            matches!(get_keyword(second), Keyword::FIRST | Keyword::NEXT)
        }
        _ => false,
    }
}

/// Whether `current`, inside square brackets, is the colon after a slice's lower bound, as in `array[1:id]`.
fn is_slice_separator(preceding: &[SourceToken], current: &SourceToken) -> bool {
    let Some(previous) = preceding.last() else { return false };
    let follows_operand = match &previous.token {
        Token::Number(..) | Token::RParen | Token::RBracket => true,
        // In `THEN :id` the word is no operand, but a column can be named like a keyword.
        Token::Word(word) => word.keyword == Keyword::NoKeyword || previous.range.end == current.range.start,
        _ => false,
    };
    current.token == Token::Colon && follows_operand
}

/// Returns `name` if `tokens` starts with `:name`.
fn match_parameter_name(tokens: &[SourceToken]) -> Option<String> {
    let [colon, name, ..] = tokens else { return None };
    let Token::Word(word) = &name.token else { return None };
    let is_parameter = colon.token == Token::Colon
        && colon.range.end == name.range.start
        && word.quote_style.is_none()
        && word.value.starts_with(|character: char| character.is_alphabetic() || character == '_');
    is_parameter.then(|| word.value.clone())
}

fn match_scalar_parameter(tokens: &[SourceToken]) -> Option<ParameterMatch> {
    let name = match_parameter_name(tokens)?;
    Some(ParameterMatch { fragment: SqlFragment::ScalarParameter(name), token_count: 2 })
}

/// Matches `IN (:name)` or `= ANY(:name)`.
///
/// `NOT IN (:name)` takes a scalar: with a batch, each id's result would also exclude the rows of the other ids.
fn match_list_parameter(preceding: &[SourceToken], tokens: &[SourceToken]) -> Option<ParameterMatch> {
    let is_negated = preceding.last().is_some_and(|previous| get_keyword(previous) == Keyword::NOT);
    let operand = match tokens {
        [operator, operand @ ..] if get_keyword(operator) == Keyword::IN && !is_negated => operand,
        [operator, any, operand @ ..] if operator.token == Token::Eq && get_keyword(any) == Keyword::ANY => operand,
        _ => return None,
    };
    let [open, _colon, _name, close, following @ ..] = operand else { return None };
    if open.token != Token::LParen || close.token != Token::RParen {
        return None;
    }
    let name = match_parameter_name(&operand[1..])?;
    Some(ParameterMatch { fragment: SqlFragment::ListParameter(name), token_count: tokens.len() - following.len() })
}
