//! A job's SQL, and the positions of its `:name` parameters.
//!
//! Quoting and comments differ by dialect, and the dialect is unknown when the job is parsed, because `database.url` is
//! expanded only to connect. So the text is tokenized in every dialect. The job is validated against the dialect that
//! the text appears to be written in, and a query is built from the tokens of the server's own dialect.

mod dependencies;
mod statement;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Deserialize;
use sqlparser::dialect::{Dialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::parser::Parser;
use strum::VariantArray;

use crate::common::error::usage_error;
pub use dependencies::TableName;
pub use statement::{SqlFragment, Statement};

/// In order of preference, for text that is valid in several dialects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum SqlDialect {
    #[strum(to_string = "PostgreSQL")]
    Postgres,
    #[strum(to_string = "MySQL")]
    Mysql,
    #[strum(to_string = "SQLite")]
    Sqlite,
}

impl SqlDialect {
    fn to_parser_dialect(self) -> &'static dyn Dialect {
        match self {
            SqlDialect::Postgres => &PostgreSqlDialect {},
            SqlDialect::Mysql => &MySqlDialect {},
            SqlDialect::Sqlite => &SQLiteDialect {},
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Sql {
    pub text: String,
    /// The statement or the error message in each dialect, indexed by `SqlDialect`.
    statements: Vec<Result<Statement, String>>,
    /// The statement in the inferred dialect.
    inferred_statement: Statement,
}

impl Sql {
    /// Returns the name of each parameter in the inferred dialect, once for each occurrence.
    pub fn get_parameter_names(&self) -> impl Iterator<Item = &str> {
        self.inferred_statement.get_parameter_names()
    }

    /// Returns the statement as a server of `dialect` reads it.
    ///
    /// Fails if its parameters differ from those that the job was validated against.
    pub fn get_statement(&self, dialect: SqlDialect) -> Result<&Statement> {
        let statement = self.statements[dialect as usize].as_ref();
        let statement = statement.map_err(|message| usage_error!("invalid SQL for {dialect}: {message}"))?;
        let actual: BTreeSet<_> = statement.get_parameter_names().collect();
        let expected: BTreeSet<_> = self.inferred_statement.get_parameter_names().collect();
        match actual.symmetric_difference(&expected).next() {
            None => Ok(statement),
            Some(name) => Err(usage_error!(
                "ambiguous SQL for {dialect}: whether `:{name}` is a parameter depends on the dialect; \
                 check the quotes and comments before it"
            )),
        }
    }

    /// Returns the tables that alone determine the result, or `None` if that cannot be established.
    pub fn list_table_dependencies(&self, dialect: SqlDialect) -> Option<Vec<TableName>> {
        // MySQL and MariaDB execute these comments.
        if self.text.contains("/*!") || self.text.contains("/*M!") {
            return None;
        }
        dependencies::list_tables(parse_syntax(self.get_statement(dialect).ok()?, dialect)?.first()?)
    }
}

/// Parses `statement` with a literal for each parameter. Returns `None` if the grammar of `dialect` rejects it.
fn parse_syntax(statement: &Statement, dialect: SqlDialect) -> Option<Vec<sqlparser::ast::Statement>> {
    let mut text = String::new();
    for fragment in &statement.fragments {
        text += match fragment {
            SqlFragment::Text(fragment_text) => fragment_text.as_str(),
            SqlFragment::ScalarParameter(_) => " 1 ",
            SqlFragment::ListParameter(_) => " IN (1) ",
        };
    }
    Parser::parse_sql(dialect.to_parser_dialect(), &text).ok()
}

/// Returns the first dialect in which the syntax is valid. The parser does not know every server's whole grammar, so
/// the fallback is the first dialect that has a statement.
fn infer_dialect(statements: &[Result<Statement, String>]) -> SqlDialect {
    let mut dialects = SqlDialect::VARIANTS.iter().copied();
    let parsed_dialect = dialects.clone().find(|&dialect| {
        statements[dialect as usize].as_ref().is_ok_and(|statement| parse_syntax(statement, dialect).is_some())
    });
    parsed_dialect
        .or_else(|| dialects.find(|&dialect| statements[dialect as usize].is_ok()))
        .unwrap_or(SqlDialect::Postgres)
}

impl TryFrom<String> for Sql {
    type Error = String;

    fn try_from(text: String) -> Result<Sql, String> {
        let statements: Vec<_> = SqlDialect::VARIANTS.iter().map(|&dialect| Statement::parse(&text, dialect)).collect();
        let inferred_dialect = infer_dialect(&statements);
        let inferred_statement = statements[inferred_dialect as usize].clone()?;
        Ok(Sql { text, statements, inferred_statement })
    }
}
