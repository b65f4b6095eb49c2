//! Sorts a store's failure by what the caller can do about it, and keeps the store's own reason.
//!
//! A missing file is [`Error::Damaged`], and a forbidden one [`Error::InvalidRequest`].

use std::error::Error as StdError;
use std::io::ErrorKind::{
    self, InvalidFilename, IsADirectory, NotADirectory, NotFound, PermissionDenied,
};

use super::answer::{StoreAnswer, causes};
use crate::model::Error;

/// The error for a request to `location`. `has_expired` is about vended credentials.
pub(super) fn failed(
    location: &str,
    has_expired: bool,
    error: impl StdError + Send + Sync + 'static,
) -> Error {
    // The store could not be built, or got no credentials or signature.
    if let Some(ours) = causes(&error).find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    let answer = StoreAnswer::of(&error);
    let code = answer.as_ref().map_or("", StoreAnswer::code);
    let reason = answer.as_ref().map(|answer| answer.reason.clone());
    let reason = reason.or_else(|| hdfs_failure(&error).map(|(_, reason)| reason));
    let because = reason.filter(|reason| !reason.is_empty()).map(|reason| format!(" ({reason})"));
    let because = because.unwrap_or_default();
    // A listing that is refused has no type of its own.
    let is_denied = answer.as_ref().is_some_and(|answer| matches!(answer.status, 401 | 403));
    let kind = if is_denied { Some(PermissionDenied) } else { kind_of(&error) };

    let failure = match (kind, remedy_for(code)) {
        (_, Some(remedy)) => Error::invalid(format!("cannot read {location}{because}; {remedy}")),
        (Some(NotFound | NotADirectory | IsADirectory), _) => missing(location),
        (Some(PermissionDenied), _) if has_expired => Error::unavailable(format!(
            "the credentials that the catalog vended have expired{because}"
        )),
        (Some(PermissionDenied), _) => Error::invalid(format!(
            "access to {location} was denied{because}; check the credentials and permissions{}",
            right_to_list(location, code)
        )),
        (Some(InvalidFilename), _) => {
            Error::invalid(format!("{location} is not a usable location: {error}"))
        }
        _ => Error::unavailable(format!("cannot read {location}: {}; retry", with_root(&error))),
    };
    failure.caused_by(error)
}

pub(super) fn missing(location: &str) -> Error {
    let message = format!(
        "{location} is missing; if its snapshot has just expired, run the query again, \
         else restore the file"
    );
    Error::Damaged(message.into())
}

/// An HTTP client's message leaves out why it could not connect, such as an unknown authority.
fn with_root(error: &(dyn StdError + 'static)) -> String {
    let (text, root) = (error.to_string(), causes(error).last().unwrap_or(error).to_string());
    if text.contains(&root) { text } else { format!("{text}: {root}") }
}

/// For the codes of S3, GCS and Azure whose status would suggest another remedy.
fn remedy_for(code: &str) -> Option<&'static str> {
    Some(match code {
        "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated" => {
            "the file is archived, so restore it first"
        }
        "RequestTimeTooSkewed" => "set this machine's clock right",
        "NoSuchBucket" | "InvalidBucketName" | "NoSuchAccessPoint" | "ContainerNotFound"
        | "FilesystemNotFound" => "check the name of the bucket or container, and the endpoint",
        _ => return None,
    })
}

/// A folder's next version is found by asking for it, and a refusal does not prove it absent.
fn right_to_list(location: &str, code: &str) -> String {
    let right = match location.split_once("://") {
        _ if !matches!(code, "" | "AccessDenied") => return String::new(),
        Some(("s3" | "s3a" | "s3n", _)) => "s3:ListBucket",
        Some(("gs" | "gcs", _)) => "storage.objects.list",
        _ => return String::new(),
    };
    format!(". Without `{right}`, which a table's folder needs, a missing file is denied too")
}

/// What the types in `error` say. Its text may hold a path, and so any word.
pub(super) fn kind_of(error: &(dyn StdError + 'static)) -> Option<ErrorKind> {
    use object_store::Error as Store;
    if let Some((kind, _)) = hdfs_failure(error) {
        return Some(kind);
    }
    causes(error).find_map(|cause| match cause.downcast_ref() {
        Some(Store::NotFound { .. }) => Some(NotFound),
        Some(Store::PermissionDenied { .. } | Store::Unauthenticated { .. }) => {
            Some(PermissionDenied)
        }
        Some(Store::InvalidPath { .. }) => Some(InvalidFilename),
        _ => cause.downcast_ref().map(std::io::Error::kind),
    })
}

/// A name node's error is the name of a Java class, and a message with a stack trace.
#[cfg(feature = "hdfs")]
fn hdfs_failure(error: &(dyn StdError + 'static)) -> Option<(ErrorKind, String)> {
    use hdfs_native::HdfsError::{FatalRPCError, GSSAPIError, NoSASLMechanism, RPCError};
    causes(error).find_map(|cause| match cause.downcast_ref()? {
        RPCError(class, message) | FatalRPCError(class, message) => {
            let kind = match class.rsplit('.').next()? {
                "AccessControlException" => PermissionDenied,
                "FileNotFoundException" => NotFound,
                _ => return None,
            };
            Some((kind, super::answer::first_line(message).to_owned()))
        }
        GSSAPIError(..) | NoSASLMechanism => Some((PermissionDenied, cause.to_string())),
        _ => None,
    })
}

#[cfg(not(feature = "hdfs"))]
fn hdfs_failure(_: &(dyn StdError + 'static)) -> Option<(ErrorKind, String)> {
    None
}
