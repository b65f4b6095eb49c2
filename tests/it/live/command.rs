//! Runs the binary in a folder of its own, with none of the user's settings.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// The current and home folder of the commands that it runs.
pub struct Home {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

impl Home {
    pub fn new() -> Self {
        Home { folder: TempDir::new().unwrap(), variables: Vec::new() }
    }

    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A file's text; empty if it does not exist.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// The snapshot in `cursor.json`.
    pub fn cursor(&self) -> Option<i64> {
        let text = Some(self.read("cursor.json")).filter(|text| !text.is_empty())?;
        serde_json::from_str::<Value>(&text).unwrap()["snapshot_id"].as_i64()
    }

    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        command.env("HOME", self.folder.path()).envs(self.variables.iter().cloned());
        command.current_dir(self.folder.path()).stdin(Stdio::null());
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_iceberg-changes"));
        command.args(args);
        command
    }

    pub fn run(&self, args: &[&str]) -> Done {
        Done::from(self.command(args).output().unwrap())
    }

    /// Runs `read TABLE --cursor cursor.json`.
    pub fn resume(&self, table: &str, flags: &[&str]) -> Done {
        self.run(&[&["read", table, "--cursor", "cursor.json"], flags].concat())
    }

    /// Starts `read TABLE --cursor cursor.json --follow`.
    pub fn follow(&self, table: &str, flags: &[&str]) -> Running {
        Running::start(&mut self.follow_command(table, flags))
    }

    pub fn follow_command(&self, table: &str, flags: &[&str]) -> Command {
        let follow = ["read", table, "--cursor", "cursor.json", "-f", "--poll-interval", "10ms"];
        self.command(&[&follow, flags].concat())
    }
}

pub struct Done {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl From<Output> for Done {
    fn from(output: Output) -> Self {
        let stderr = String::from_utf8(output.stderr).unwrap();
        Done { code: output.status.code(), stdout: output.stdout, stderr }
    }
}

impl Done {
    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        &self.stdout
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        std::str::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts the exit code, and that the error is printed once and holds `words`.
    #[track_caller]
    pub fn fails(&self, code: i32, words: &str) {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        let errors = self.stderr.lines().filter(|line| line.starts_with("error: ")).count();
        assert_eq!(errors, 1, "{}", self.stderr);
        let error = &self.stderr[self.stderr.find("error: ").unwrap()..];
        assert!(error.contains(words), "no `{words}` in {error}");
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
    }
}

/// A process that is killed if the test ends first.
pub struct Running {
    child: Child,
    output: Option<[JoinHandle<Vec<u8>>; 2]>,
    warnings: Receiver<String>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (sender, warnings) = channel();
        let stdout = thread::spawn(move || {
            let mut bytes = Vec::new();
            stdout.read_to_end(&mut bytes).unwrap();
            bytes
        });
        let stderr = thread::spawn(move || {
            let lines = BufReader::new(stderr).lines().map(Result::unwrap);
            let lines = lines.inspect(|line| drop(sender.send(line.clone())));
            lines.flat_map(|line| (line + "\n").into_bytes()).collect()
        });
        Running { child, output: Some([stdout, stderr]), warnings }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for `condition`, during which the process must stay alive.
    #[track_caller]
    pub fn until(&mut self, mut condition: impl FnMut() -> bool) {
        let start = Instant::now();
        while !condition() {
            if self.child.try_wait().unwrap().is_some() || start.elapsed() > PATIENCE {
                panic!("ended or hung: {:#?}", self.warnings.try_iter().collect::<Vec<_>>());
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn until_it_says(&self, words: &str) -> String {
        let lines = std::iter::repeat_with(|| self.warnings.recv_timeout(PATIENCE).unwrap());
        lines.into_iter().find(|line| line.contains(words)).unwrap()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn stop(self) -> Done {
        self.signal("TERM");
        self.wait()
    }

    pub fn kill(mut self) -> Done {
        self.child.kill().unwrap();
        self.wait()
    }

    pub fn wait(mut self) -> Done {
        let start = Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < PATIENCE, "the process did not end");
            thread::sleep(Duration::from_millis(1));
        }
        let [stdout, stderr] = self.output.take().unwrap().map(|reader| reader.join().unwrap());
        Output { status: self.child.wait().unwrap(), stdout, stderr }.into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
