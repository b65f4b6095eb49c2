//! PostgreSQL's errors, by what can be done about them.

use crate::driver::DriverError;
use crate::model::Error;
use crate::sink::database::connection::MAKE_WAY;
use crate::sink::database::replica::{KEY_REMEDY, Refusal};

pub(super) fn failed(error: impl Into<DriverError>) -> Error {
    failed_to("PostgreSQL", error.into())
}

pub(super) fn failed_to(action: &str, error: DriverError) -> Error {
    let Some(report) = error.report() else {
        return Refusal::or_other_failure(None, format!("{action}: {error}"), error);
    };
    let code = report.code().code();
    let remedy = match code {
        "23505" if report.constraint().is_none_or(|name| name.contains("_pkey")) => {
            Some(KEY_REMEDY)
        }
        "55P03" => Some("another transaction is using the replica"),
        "2BP01" | "0A000" if report.detail().is_some() => Some(MAKE_WAY),
        _ => None,
    };
    let refusal = match code {
        "23505" | "23P01" => Some(Refusal::Duplicate),
        "54000" if report.message().starts_with("index row") => Some(Refusal::TooLongForIndex),
        // A wrong value, a violated constraint, and a trigger's own error.
        _ if ["22", "23", "P0"].iter().any(|class| code.starts_with(class)) => Some(Refusal::Other),
        _ => None,
    };
    let remedy = remedy.map(|remedy| format!("; {remedy}")).unwrap_or_default();
    Refusal::or_other_failure(refusal, format!("{action}: {error}{remedy}"), error)
}
