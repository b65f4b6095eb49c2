//! The flags of a cluster, and the addresses in them.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, value_parser};
use url::Url;

use crate::cli::args::SessionArgs;
use crate::cli::failure::{Failure, Result};

const SCHEDULER_PORT: u16 = 50050;

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// Run the query's feeds on the executors of this scheduler
    #[arg(long, value_name = "HOST:PORT")]
    pub ballista: Option<Address>,
    /// How many tasks to split each stage into; at least the executors' total of --tasks
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..), requires = "ballista")]
    pub partitions: u16,
}

#[derive(Args)]
#[command(mut_arg("tables", |table| table.hide(true)))]
pub struct SchedulerArgs {
    /// Where to listen; port 0 finds a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
    pub bind: Address,
    /// How long an executor may be silent, and a query may wait for one to join
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = value_parser!(u16).range(3..))]
    pub executor_timeout: u16,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Args)]
#[command(mut_arg("tables", |table| table.hide(true)))]
pub struct ExecutorArgs {
    /// The scheduler to join
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
    pub scheduler: Address,
    /// Where to listen, on two free ports; the scheduler, executors and clients connect to them
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", value_parser = host)]
    pub bind: Address,
    /// How many tasks to run at once [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub tasks: Option<u16>,
    /// Where to keep shuffled rows and results [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    pub work_dir: Option<PathBuf>,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Clone, Debug)]
pub struct Address {
    /// An IPv6 address has its brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn url(&self) -> String {
        format!("http://{self}")
    }

    /// Checks that this address is free, and finds a port if it has none. Ballista binds its own
    /// sockets, so the listener only holds the port until then.
    pub(super) fn reserve(&self) -> Result<(SocketAddr, TcpListener)> {
        let listener = TcpListener::bind(self.to_string());
        let reserved = listener.and_then(|listener| Ok((listener.local_addr()?, listener)));
        reserved.map_err(|error| Failure::Error(format!("cannot listen on {self}: {error}")))
    }
}

pub(super) fn warn_if_exposed(address: SocketAddr) {
    if !address.ip().is_loopback() {
        tracing::warn!(
            "Ballista has no authentication: whoever reaches {} can read and write files as this \
             process",
            address.ip()
        );
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            SocketAddr::V4(address) => address.ip().to_string(),
            SocketAddr::V6(address) => format!("[{}]", address.ip()),
        };
        Address { host, port: address.port() }
    }
}

fn parse(text: &str) -> Option<(String, Option<u16>)> {
    let bare = text.strip_prefix("df://").or(text.strip_prefix("http://")).unwrap_or(text);
    let url = Url::parse(&format!("df://{}", bare.trim_end_matches('/'))).ok()?;
    let host = url.host_str().filter(|host| host.parse::<u32>().is_err())?;
    let is_bare = url.path().is_empty() && !bare.contains(['@', '?', '#']);
    is_bare.then(|| (host.to_owned(), url.port()))
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = parse(text).ok_or("expected an address such as 127.0.0.1:50050")?;
        Ok(Address { host, port: port.unwrap_or(SCHEDULER_PORT) })
    }
}

fn host(text: &str) -> Result<Address, &'static str> {
    match (text.parse(), parse(text)) {
        (Ok(ip), _) => Ok(SocketAddr::new(ip, 0).into()),
        (_, Some((host, None))) => Ok(Address { host, port: 0 }),
        _ => Err("expected a host without a port, such as 10.0.0.7"),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
