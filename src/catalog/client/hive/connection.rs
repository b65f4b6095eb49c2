//! Calls in Thrift's binary protocol, with values in place of generated structs.
//!
//! The `thrift` crate only blocks, and a look-up must not need a thread.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest wait for the next bytes.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Far deeper than any of Hive's structs, and far from the end of the stack.
const MAX_DEPTH: usize = 32;
/// As long as a metastore lets a whole message be by default.
const MAX_LENGTH: usize = 100 << 20;

/// A message begins with the protocol's version and its kind.
const CALL: u32 = 0x8001_0001;
const REPLY: u32 = 0x8001_0002;
const EXCEPTION: u32 = 0x8001_0003;

const STOP: u8 = 0;
const BOOL: u8 = 2;
const BYTE: u8 = 3;
const DOUBLE: u8 = 4;
const I16: u8 = 6;
const I32: u8 = 8;
const I64: u8 = 10;
const STRING: u8 = 11;
const STRUCT: u8 = 12;
const MAP: u8 = 13;
const SET: u8 = 14;
const LIST: u8 = 15;

/// An argument of a call. Fields are numbered from 1, as are the arguments themselves.
#[derive(Clone)]
pub(super) enum Argument {
    Text(String),
    Texts(Vec<String>),
    Numbers(Vec<i32>),
    Struct(Vec<Argument>),
}

/// What a reader needs of a reply.
pub(super) enum Value {
    Text(String),
    Number(i32),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Struct(BTreeMap<i16, Value>),
    Other,
}

impl Value {
    pub fn field(&self, id: i16) -> Option<&Value> {
        let Value::Struct(fields) = self else { return None };
        fields.get(&id)
    }

    pub fn text(&self) -> Option<String> {
        let Value::Text(text) = self else { return None };
        Some(text.clone())
    }

    pub fn items(&self) -> Option<&[Value]> {
        let Value::List(items) = self else { return None };
        Some(items)
    }
}

pub(super) struct Connection {
    socket: TcpStream,
    unread: BytesMut,
}

impl Connection {
    /// `address` is `host:port`.
    pub async fn open(address: &str) -> io::Result<Self> {
        let mut socket = Err(io::Error::other("its host has no address"));
        for address in tokio::net::lookup_host(address).await? {
            if socket.is_err() {
                socket = within(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
            }
        }
        let socket = socket?;
        socket.set_nodelay(true)?;
        Ok(Connection { socket, unread: BytesMut::new() })
    }

    /// The reply is a struct, with the result in field 0 or an exception in another. `None` if the
    /// server has no such method. An answer in another protocol is [`ErrorKind::InvalidData`].
    pub async fn call(
        &mut self,
        method: &str,
        arguments: &[Argument],
    ) -> io::Result<Option<Value>> {
        const UNKNOWN_METHOD: i32 = 1;
        let mut call = Vec::new();
        call.put_u32(CALL);
        put_text(&mut call, method);
        call.put_i32(0);
        put_struct(&mut call, arguments);
        within(STALL_TIMEOUT, self.socket.write_all(&call)).await?;

        let kind = self.next(4).await?.get_u32();
        if kind != REPLY && kind != EXCEPTION {
            return Err(ErrorKind::InvalidData.into());
        }
        let _method_and_sequence = (self.read(STRING, 0).await?, self.read(I32, 0).await?);
        let body = self.read(STRUCT, 0).await?;
        match (kind, body.field(2)) {
            (REPLY, _) => Ok(Some(body)),
            (_, Some(Value::Number(UNKNOWN_METHOD))) => Ok(None),
            _ => {
                let message = body.field(1).and_then(Value::text).unwrap_or_default();
                Err(io::Error::other(format!("it answered: {message}")))
            }
        }
    }

    async fn read(&mut self, kind: u8, depth: usize) -> io::Result<Value> {
        Ok(match kind {
            BOOL | BYTE => self.next(1).await.map(|_| Value::Other)?,
            I16 => self.next(2).await.map(|_| Value::Other)?,
            I32 => Value::Number(self.next(4).await?.get_i32()),
            I64 | DOUBLE => self.next(8).await.map(|_| Value::Other)?,
            STRING => {
                let length = self.length().await?;
                Value::Text(String::from_utf8_lossy(&self.next(length).await?).into())
            }
            _ if depth < MAX_DEPTH => Box::pin(self.read_nested(kind, depth + 1)).await?,
            _ => return Err(ErrorKind::InvalidData.into()),
        })
    }

    async fn read_nested(&mut self, kind: u8, depth: usize) -> io::Result<Value> {
        match kind {
            LIST | SET => {
                let (kind, mut items) = (self.next(1).await?[0], Vec::new());
                for _ in 0..self.length().await? {
                    items.push(self.read(kind, depth).await?);
                }
                Ok(Value::List(items))
            }
            MAP => {
                let (kinds, mut entries) = (self.next(2).await?, Vec::new());
                for _ in 0..self.length().await? {
                    let key = self.read(kinds[0], depth).await?;
                    entries.push((key, self.read(kinds[1], depth).await?));
                }
                Ok(Value::Map(entries))
            }
            STRUCT => {
                let mut fields = BTreeMap::new();
                loop {
                    let kind = self.next(1).await?[0];
                    if kind == STOP {
                        return Ok(Value::Struct(fields));
                    }
                    let id = self.next(2).await?.get_i16();
                    fields.insert(id, self.read(kind, depth).await?);
                }
            }
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    async fn length(&mut self) -> io::Result<usize> {
        let length = self.next(4).await?.get_u32() as usize;
        if length <= MAX_LENGTH { Ok(length) } else { Err(ErrorKind::InvalidData.into()) }
    }

    async fn next(&mut self, count: usize) -> io::Result<BytesMut> {
        while self.unread.len() < count {
            self.unread.reserve(8 << 10);
            if within(STALL_TIMEOUT, self.socket.read_buf(&mut self.unread)).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(self.unread.split_to(count))
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(limit, work).await?
}

fn put_text(message: &mut Vec<u8>, text: &str) {
    message.put_u32(text.len() as u32);
    message.put_slice(text.as_bytes());
}

fn put_struct(message: &mut Vec<u8>, fields: &[Argument]) {
    for (id, field) in (1_i16..).zip(fields) {
        message.put_u8(match field {
            Argument::Text(_) => STRING,
            Argument::Texts(_) | Argument::Numbers(_) => LIST,
            Argument::Struct(_) => STRUCT,
        });
        message.put_i16(id);
        match field {
            Argument::Text(text) => put_text(message, text),
            Argument::Texts(texts) => {
                message.put_u8(STRING);
                message.put_u32(texts.len() as u32);
                texts.iter().for_each(|text| put_text(message, text));
            }
            Argument::Numbers(numbers) => {
                message.put_u8(I32);
                message.put_u32(numbers.len() as u32);
                numbers.iter().for_each(|number| message.put_i32(*number));
            }
            Argument::Struct(fields) => put_struct(message, fields),
        }
    }
    message.put_u8(STOP);
}
