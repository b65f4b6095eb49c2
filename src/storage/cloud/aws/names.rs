//! The names of AWS's regions and hosts.

use aws_sdk_sts::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};

use crate::model::{Error, Result};

pub(crate) const DEFAULT_REGION: &str = "us-east-1";

/// The URL of AWS's own `service` in `region`, in whichever partition that is.
pub(crate) async fn public_endpoint(service: &str, region: &str) -> Result<String> {
    check_aws_name(region)?;
    let domain = domain_of(region).await;
    let domain =
        domain.ok_or_else(|| Error::invalid(format!("'{region}' is not a region of AWS")))?;
    Ok(format!("https://{service}.{region}.{domain}"))
}

/// AWS's crates show their table of partitions only through a service's endpoints.
async fn domain_of(region: &str) -> Option<String> {
    let (resolver, place) =
        (DefaultResolver::new(), Params::builder().region(region).build().ok()?);
    let sts = ResolveEndpoint::resolve_endpoint(&resolver, &place).await.ok()?;
    sts.url().strip_prefix(&format!("https://sts.{region}.")).map(str::to_owned)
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

    #[tokio::test]
    async fn a_region_chooses_the_host_in_its_partition_and_cannot_name_another() {
        for (region, domain) in [
            ("us-east-1", "amazonaws.com"),
            ("eu-newest-9", "amazonaws.com"),
            ("us-gov-west-1", "amazonaws.com"),
            ("cn-north-1", "amazonaws.com.cn"),
            ("eusc-de-east-1", "amazonaws.eu"),
            ("us-iso-east-1", "c2s.ic.gov"),
            ("us-isob-east-1", "sc2s.sgov.gov"),
            ("eu-isoe-west-1", "cloud.adc-e.uk"),
            ("us-isof-south-1", "csp.hci.ic.gov"),
        ] {
            let endpoint = public_endpoint("glue", region).await.unwrap();
            assert_eq!(endpoint, format!("https://glue.{region}.{domain}"));
        }
        assert!(public_endpoint("glue", "example.com/").await.is_err());
    }
}
