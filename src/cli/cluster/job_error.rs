//! Reads a failed job's error, which Ballista gives as the `Debug` text of nested errors.

use super::watchdog::{EXECUTOR_LOST, NO_EXECUTOR};

/// Whether the same plan may succeed as a new job.
pub fn is_executor_lost(error: &str) -> bool {
    // The last two are a shuffle read that could not start, and one that was cut off.
    [EXECUTOR_LOST, "FetchFailed(", "IpcError("].iter().any(|words| error.contains(words))
}

pub fn explain(error: &str) -> String {
    if error.contains(NO_EXECUTOR) {
        return format!("{NO_EXECUTOR}; start one with `iceberg-changes executor`");
    }
    if is_executor_lost(error) {
        let cause = innermost(error);
        return format!("executors keep being lost, or cannot reach each other ({})", cause.trim());
    }
    format!("an executor failed: {}", innermost(error).trim())
}

/// The message that the most layers of quoting lie around.
fn innermost(text: &str) -> String {
    if let Some(message) = literal_after(text, "message: ") {
        // Only the errors of a feed name a table.
        return match literal_after(text, "table: Some(") {
            Some(table) => format!(
                "{table}: {message} (executors read the table at the client's paths, \
                 with their own store settings)"
            ),
            None => message,
        };
    }
    literal_after(text, "(").map_or_else(|| text.to_owned(), |inner| innermost(&inner))
}

/// The first string literal that follows `prefix` and is not inside another.
fn literal_after(text: &str, prefix: &str) -> Option<String> {
    let at = text.find(&format!("{prefix}\""))? + prefix.len();
    serde_json::Deserializer::from_str(&text[at..]).into_iter().next()?.ok()
}
