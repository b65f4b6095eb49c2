//! The bytes of one of our nodes: a mark, the crate's version, and compressed JSON.

use std::io::Read;

use bytes::Bytes;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::Expr;
use datafusion_proto::bytes::Serializeable;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::{Error, Result};
use crate::sql::scalar_functions;

/// No protobuf message starts with a zero byte, so an inner codec's are not taken for ours.
const MARK: &[u8] = b"\0iceberg-changes ";
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "\n");
/// The most JSON that a node may unpack to: room for about two million files.
const MAX_JSON_BYTES: u64 = 1 << 30;

pub(super) fn seal(node: &impl Serialize, buffer: &mut Vec<u8>) -> Result<()> {
    let json = serde_json::to_vec(node).map_err(|error| Error::bug(error.to_string()))?;
    if json.len() as u64 > MAX_JSON_BYTES {
        return Err(Error::invalid("the window has too many files to send; split it"));
    }
    buffer.extend(MARK.iter().chain(VERSION.as_bytes()));
    zstd::stream::copy_encode(&json[..], buffer, zstd::DEFAULT_COMPRESSION_LEVEL)
        .map_err(|error| Error::bug(error.to_string()))
}

/// `None` if `buffer` belongs to another codec.
pub(super) fn open<T: DeserializeOwned>(buffer: &[u8]) -> Result<Option<T>> {
    buffer.strip_prefix(MARK).map(|sealed| unpack(sealed, MAX_JSON_BYTES)).transpose()
}

fn unpack<T: DeserializeOwned>(sealed: &[u8], max_bytes: u64) -> Result<T> {
    let packed = sealed.strip_prefix(VERSION.as_bytes()).ok_or_else(|| {
        Error::invalid(format!(
            "the plan is of another version of datafusion-iceberg-changes than {}; \
             run one version on every machine",
            VERSION.trim_end()
        ))
    })?;
    let unreadable = |problem: &dyn std::fmt::Display| {
        Error::invalid(format!("the plan of a feed cannot be decoded: {problem}"))
    };
    let mut json = Vec::new();
    zstd::Decoder::with_buffer(packed)
        .and_then(|decoder| decoder.take(max_bytes + 1).read_to_end(&mut json))
        .map_err(|error| unreadable(&error))?;
    if json.len() as u64 > max_bytes {
        return Err(unreadable(&format_args!("it unpacks to more than {max_bytes} bytes")));
    }
    serde_json::from_slice(&json).map_err(|error| unreadable(&error))
}

pub(super) fn encode_expr(expr: &Expr) -> Result<Bytes> {
    expr.to_bytes().map_err(|error| {
        Error::unsupported(format!("the filter `{expr}` cannot be sent to another machine"))
            .caused_by(error)
    })
}

/// Functions are looked up by name in `context`, and among this crate's own.
pub(super) fn decode_expr(bytes: &[u8], context: &TaskContext) -> Result<Expr> {
    let mut scalars = context.scalar_functions().clone();
    for function in scalar_functions() {
        scalars.entry(function.name().to_owned()).or_insert(function);
    }
    let context = TaskContext::new(
        context.task_id(),
        context.session_id(),
        context.session_config().clone(),
        scalars,
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    );
    Ok(Expr::from_bytes_with_ctx(bytes, &context)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(text: &str) -> Vec<u8> {
        let mut buffer = Vec::new();
        seal(&text, &mut buffer).unwrap();
        buffer
    }

    #[test]
    fn unpacking_is_bounded() {
        let buffer = sealed(&"x".repeat(998));
        assert_eq!(unpack::<String>(&buffer[MARK.len()..], 1000).unwrap().len(), 998);
        let error = unpack::<String>(&buffer[MARK.len()..], 999).unwrap_err();
        assert!(error.to_string().contains("more than 999 bytes"), "{error}");
    }

    #[test]
    fn a_cut_node_is_an_error() {
        let buffer = sealed("some text");
        for end in MARK.len()..buffer.len() {
            assert!(open::<String>(&buffer[..end]).is_err(), "{end}");
        }
    }

    #[test]
    fn another_version_is_refused() {
        let mut buffer = sealed("some text");
        buffer.insert(MARK.len(), b'9');
        let error = open::<String>(&buffer).unwrap_err();
        assert!(error.to_string().contains("run one version"), "{error}");
    }
}
