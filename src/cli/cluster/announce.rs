//! A server's news on stderr.

use std::fmt::Display;
use std::io::Write;

use datafusion_iceberg_changes::escape_controls;

/// Tells the operator of a server what it is doing.
pub fn announce(news: impl Display) {
    writeln!(std::io::stderr(), "{}", escape_controls(&news.to_string(), &[])).ok();
}
