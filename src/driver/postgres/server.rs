//! The servers that a URI names, and the attempts to connect to one of them.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use itertools::Itertools;
use rand::seq::SliceRandom;
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation, TargetSessionAttrs};
use tokio_postgres::error::SqlState;

use super::client::PostgresClient;
use super::files::{own_file, password};
use super::settings::{Parameters, Settings};
use super::tls::Tls;
use crate::driver::failure::DriverError;

const DEFAULT_PORT: u16 = 5432;
const SOCKET_FOLDERS: [&str; 3] = ["/var/run/postgresql", "/private/tmp", "/tmp"];
const CONNECT_SECONDS: u64 = 30;
/// With the system's two hours, a wait for a server that has vanished would last as long.
const KEEPALIVE_IDLE_SECONDS: u64 = 60;
const KEEPALIVE_INTERVAL_SECONDS: u64 = 10;

#[derive(Clone)]
pub(crate) struct PostgresServer {
    settings: Settings,
    hosts: Vec<Host>,
    /// All but the host, the password and the mode of TLS.
    config: Box<Config>,
    tls: Box<Tls>,
    timeout: Duration,
    /// The kinds of session to look for, in turn.
    wanted: &'static [TargetSessionAttrs],
    is_balanced: bool,
}

#[derive(Clone)]
struct Host {
    /// A name, an address, or the folder of a socket.
    name: String,
    address: Option<IpAddr>,
    port: u16,
}

impl PostgresServer {
    pub(in crate::driver) fn new(parameters: Parameters) -> Result<Self, String> {
        use TargetSessionAttrs::{Any, ReadOnly, ReadWrite};
        const SESSIONS: [(&str, &[TargetSessionAttrs]); 6] = [
            ("any", &[Any]),
            ("read-write", &[ReadWrite]),
            ("primary", &[ReadWrite]),
            ("read-only", &[ReadOnly]),
            ("standby", &[ReadOnly]),
            ("prefer-standby", &[ReadOnly, Any]),
        ];
        let settings = Settings::complete(parameters)?;
        let timeout = match settings.number("connect_timeout")? {
            Some(0) => Duration::MAX,
            seconds => Duration::from_secs(seconds.unwrap_or(CONNECT_SECONDS)),
        };
        let balancing = [("disable", false), ("random", true)];
        Ok(PostgresServer {
            hosts: hosts(&settings)?,
            config: config(&settings)?.into(),
            tls: Tls::new(&settings)?.into(),
            timeout,
            wanted: settings.choice("target_session_attrs", &SESSIONS)?.unwrap_or(&[Any]),
            is_balanced: settings.choice("load_balance_hosts", &balancing)?.unwrap_or(false),
            settings,
        })
    }

    pub(in crate::driver) fn with_search_path(mut self, schemas: &str) -> Self {
        // The server splits its start-up options at spaces.
        let path = format!("-c search_path={}", schemas.replace('\\', "\\\\").replace(' ', "\\ "));
        let options = self.setting("options").into_iter().chain([path.as_str()]).join(" ");
        self.settings.0.insert("options".to_owned(), options);
        self
    }

    pub(in crate::driver) fn setting(&self, key: &str) -> Option<&str> {
        self.settings.get(key)
    }

    /// Connects to the first host that will do. The error is that of the last.
    pub async fn connect(&self) -> Result<PostgresClient, DriverError> {
        let mut hosts = self.hosts.iter().collect_vec();
        if self.is_balanced {
            hosts.shuffle(&mut rand::rng());
        }
        let mut failure = DriverError::Timeout;
        for wanted in self.wanted {
            for host in &hosts {
                match tokio::time::timeout(self.timeout, self.connect_to(host, *wanted)).await {
                    Ok(Ok(client)) => return Ok(client),
                    Ok(Err(error)) => failure = error,
                    Err(_) => failure = DriverError::Timeout,
                }
            }
        }
        Err(failure)
    }

    async fn connect_to(
        &self,
        host: &Host,
        wanted: TargetSessionAttrs,
    ) -> Result<PostgresClient, DriverError> {
        let mut config = self.config.clone();
        config.host(&host.name).port(host.port).target_session_attrs(wanted);
        if let Some(address) = host.address {
            config.hostaddr(address);
        }
        if let Some(options) = self.setting("options") {
            config.options(options);
        }
        if let Some(password) = self.password_for(host) {
            config.password(password);
        }
        let (first, second) =
            if host.is_socket() { (SslMode::Disable, None) } else { self.tls.attempts() };
        let connector = self.tls.connector(first != SslMode::Disable || second.is_some());
        let connector = connector.map_err(DriverError::Settings)?;
        let error = match PostgresClient::connect(config.ssl_mode(first), connector.clone()).await {
            Ok(client) => return Ok(client),
            Err(error) => error,
        };
        // A failed handshake, or a rule in `pg_hba.conf`, may be for one kind of connection alone.
        let may_differ = error.report().map_or(error.is_lasting(), |report| {
            *report.code() == SqlState::INVALID_AUTHORIZATION_SPECIFICATION
        });
        match second.filter(|_| may_differ) {
            Some(mode) => {
                PostgresClient::connect(config.ssl_mode(mode), connector).await.or(Err(error))
            }
            None => Err(error),
        }
    }

    /// The file is read each time, since a password may change while a follower runs.
    fn password_for(&self, host: &Host) -> Option<String> {
        self.setting("password").map(str::to_owned).or_else(|| {
            let file = self.setting("passfile").map(PathBuf::from);
            let file = file.or_else(|| own_file(".pgpass", "pgpass.conf"))?;
            let is_default_socket = SOCKET_FOLDERS.contains(&host.name.as_str());
            let name = if is_default_socket { "localhost" } else { &host.name };
            let (user, port) = (self.config.get_user()?, host.port.to_string());
            password(&file, [name, &port, self.config.get_dbname().unwrap_or(user), user])
        })
    }
}

/// Its hosts and ports.
impl fmt::Display for PostgresServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = self.hosts.iter().map(|host| format!("{}:{}", host.name, host.port));
        write!(f, "{}", hosts.format(" or "))
    }
}

impl Host {
    fn is_socket(&self) -> bool {
        self.name.starts_with('/') && self.address.is_none()
    }
}

fn hosts(settings: &Settings) -> Result<Vec<Host>, String> {
    let list = |key| settings.get(key).map_or(Vec::new(), |list| list.split(',').collect_vec());
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ![0, count].contains(&names.len())
        || ![0, count].contains(&addresses.len())
        || ![0, 1, count].contains(&ports.len())
    {
        return Err("`host`, `hostaddr` and `port` list unequal numbers of servers".to_owned());
    }
    let host = |at: usize| {
        let given = |item: Option<&&str>| item.filter(|it| !it.is_empty()).map(|it| it.to_string());
        let port = given(ports.get(at).or(ports.first())).map(|port| port.parse());
        let port = port.unwrap_or(Ok(DEFAULT_PORT)).map_err(|_| "`port` must be a number")?;
        let address = given(addresses.get(at));
        let name = given(names.get(at)).or(address.clone()).unwrap_or_else(|| local_host(port));
        let address = address.map(|address| address.parse()).transpose();
        Ok(Host { name, address: address.map_err(|_| "`hostaddr` must be an IP address")?, port })
    };
    (0..count).map(host).collect()
}

/// Each build of libpq has its own folder of sockets.
fn local_host(port: u16) -> String {
    let has_socket = |folder: &&str| Path::new(folder).join(format!(".s.PGSQL.{port}")).exists();
    SOCKET_FOLDERS.into_iter().find(has_socket).unwrap_or("localhost").to_owned()
}

fn config(settings: &Settings) -> Result<Config, String> {
    let mut config = Config::new();
    let user = settings.get("user").map(str::to_owned).or_else(|| whoami::username().ok());
    config.user(user.ok_or("it names no user")?);
    config.application_name(settings.get("application_name").unwrap_or("iceberg-changes"));
    if let Some(database) = settings.get("dbname") {
        config.dbname(database);
    }
    let bindings = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    if let Some(binding) = settings.choice("channel_binding", &bindings)? {
        config.channel_binding(binding);
    }
    let negotiations = [("postgres", SslNegotiation::Postgres), ("direct", SslNegotiation::Direct)];
    if let Some(negotiation) = settings.choice("sslnegotiation", &negotiations)? {
        config.ssl_negotiation(negotiation);
    }

    let positive = |key| Ok::<_, String>(settings.number::<u32>(key)?.filter(|number| *number > 0));
    let seconds =
        |given: Option<u32>, default| Duration::from_secs(given.map_or(default, u64::from));
    config.keepalives(settings.number::<u32>("keepalives")? != Some(0));
    config.keepalives_idle(seconds(positive("keepalives_idle")?, KEEPALIVE_IDLE_SECONDS));
    config
        .keepalives_interval(seconds(positive("keepalives_interval")?, KEEPALIVE_INTERVAL_SECONDS));
    if let Some(count) = positive("keepalives_count")? {
        config.keepalives_retries(count);
    }
    if let Some(millis) = positive("tcp_user_timeout")? {
        config.tcp_user_timeout(Duration::from_millis(millis.into()));
    }
    Ok(config)
}
