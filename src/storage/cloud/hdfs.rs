//! HDFS, by its own protocol and without Java. Hadoop's configuration files name the clusters.

use hdfs_native_object_store::{HdfsObjectStore, HdfsObjectStoreBuilder};
use url::Url;

use super::properties::{BuildError, Properties};

/// `url` is `hdfs://host:port`, `hdfs://nameservice`, `viewfs://cluster` or `hdfs:///`.
pub(super) fn build(url: &Url, properties: &Properties) -> Result<HdfsObjectStore, BuildError> {
    let builder = HdfsObjectStoreBuilder::new();
    if url.has_host() {
        return Ok(builder.with_url(url.as_str()).build()?);
    }
    // To PyIceberg, the host `default` is `fs.defaultFS`, and the port 0 marks a nameservice.
    let Some(host) = properties.get("hdfs.host").filter(|host| *host != "default") else {
        return Ok(builder.build()?);
    };
    let mut cluster = Url::parse(&format!("hdfs://{}", host.trim_start_matches("hdfs://")))?;
    let port = properties.get("hdfs.port").map(str::parse).transpose();
    let port = port.map_err(|_| "`hdfs.port` must be a port's number")?;
    let port = port.or(cluster.port()).unwrap_or(8020);
    cluster.set_port(Some(port).filter(|port| *port != 0)).map_err(|()| "`hdfs.host` is empty")?;
    Ok(builder.with_url(cluster).build()?)
}
