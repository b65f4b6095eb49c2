//! The names of AWS's regions and hosts.

use crate::model::{Error, Result};

pub(crate) const DEFAULT_REGION: &str = "us-east-1";

/// The URL of AWS's own `service` in `region`.
pub(crate) fn public_endpoint(service: &str, region: &str) -> Result<String> {
    check_aws_name(region)?;
    let country = if region.starts_with("cn-") { ".cn" } else { "" };
    Ok(format!("https://{service}.{region}.amazonaws.com{country}"))
}

/// Refuses a region or service that cannot be part of a signature or of a host's name.
pub(crate) fn check_aws_name(name: &str) -> Result<()> {
    if name.is_empty() || name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)) {
        return Err(Error::invalid(format!(
            "'{name}' is not the name of an AWS region or service"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_chooses_the_host_and_cannot_name_another() {
        let endpoint = |region| public_endpoint("glue", region).ok();
        assert_eq!(endpoint("eu-north-1").unwrap(), "https://glue.eu-north-1.amazonaws.com");
        assert_eq!(endpoint("cn-north-1").unwrap(), "https://glue.cn-north-1.amazonaws.com.cn");
        assert_eq!(endpoint("example.com/"), None);
    }
}
