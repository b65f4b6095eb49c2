//! Blocking calls in Thrift's binary protocol, with values in place of generated structs.

use std::collections::BTreeMap;
use std::io::{self, BufReader, BufWriter};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use thrift::protocol::{
    TBinaryInputProtocol, TBinaryOutputProtocol, TFieldIdentifier, TInputProtocol, TListIdentifier,
    TMessageIdentifier, TMessageType, TOutputProtocol, TStructIdentifier, TType,
};
use thrift::{ProtocolErrorKind, new_protocol_error};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// Far deeper than any of Hive's structs, and far from the end of the stack.
const MAX_DEPTH: usize = 32;

/// An argument of a call. Fields are numbered from 1, as are the arguments themselves.
#[derive(Clone)]
pub(super) enum Argument {
    Text(String),
    Texts(Vec<String>),
    Struct(Vec<Argument>),
}

/// What a reader needs of a reply.
pub(super) enum Value {
    Text(String),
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
    input: TBinaryInputProtocol<BufReader<TcpStream>>,
    output: TBinaryOutputProtocol<BufWriter<TcpStream>>,
}

impl Connection {
    /// `address` is `host:port`.
    pub fn open(address: &str) -> io::Result<Self> {
        let mut socket = Err(io::Error::other("its host has no address"));
        for address in address.to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let socket = socket?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(READ_TIMEOUT))?;
        socket.set_write_timeout(Some(READ_TIMEOUT))?;
        Ok(Connection {
            input: TBinaryInputProtocol::new(BufReader::new(socket.try_clone()?), true),
            output: TBinaryOutputProtocol::new(BufWriter::new(socket), true),
        })
    }

    /// The reply is a struct, with the result in field 0 or an exception in another.
    pub fn call(&mut self, method: &str, arguments: &[Argument]) -> thrift::Result<Value> {
        self.output.write_message_begin(&TMessageIdentifier::new(method, TMessageType::Call, 0))?;
        self.write_struct(arguments)?;
        self.output.write_message_end()?;
        self.output.flush()?;

        if self.input.read_message_begin()?.message_type == TMessageType::Exception {
            let error = thrift::Error::read_application_error_from_in_protocol(&mut self.input)?;
            return Err(error.into());
        }
        let reply = self.read(TType::Struct, 0)?;
        self.input.read_message_end()?;
        Ok(reply)
    }

    fn write_struct(&mut self, fields: &[Argument]) -> thrift::Result<()> {
        self.output.write_struct_begin(&TStructIdentifier::new(""))?;
        for (id, field) in (1_i16..).zip(fields) {
            let kind = match field {
                Argument::Text(_) => TType::String,
                Argument::Texts(_) => TType::List,
                Argument::Struct(_) => TType::Struct,
            };
            self.output.write_field_begin(&TFieldIdentifier::new("", kind, id))?;
            match field {
                Argument::Text(text) => self.output.write_string(text)?,
                Argument::Texts(texts) => {
                    let list = TListIdentifier::new(TType::String, texts.len() as i32);
                    self.output.write_list_begin(&list)?;
                    texts.iter().try_for_each(|text| self.output.write_string(text))?;
                    self.output.write_list_end()?;
                }
                Argument::Struct(fields) => self.write_struct(fields)?,
            }
            self.output.write_field_end()?;
        }
        self.output.write_field_stop()?;
        self.output.write_struct_end()
    }

    /// The binary protocol marks neither a struct's start nor the end of a field or container.
    fn read(&mut self, kind: TType, depth: usize) -> thrift::Result<Value> {
        if depth > MAX_DEPTH {
            return Err(new_protocol_error(ProtocolErrorKind::DepthLimit, "it nests too deeply"));
        }
        Ok(match kind {
            TType::String => Value::Text(String::from_utf8_lossy(&self.input.read_bytes()?).into()),
            TType::List => {
                let list = self.input.read_list_begin()?;
                let items = (0..list.size).map(|_| self.read(list.element_type, depth + 1));
                Value::List(items.collect::<thrift::Result<_>>()?)
            }
            TType::Map => {
                let map = self.input.read_map_begin()?;
                let mut read = |kind: Option<_>| self.read(kind.unwrap_or(TType::Stop), depth + 1);
                let entries =
                    (0..map.size).map(|_| Ok((read(map.key_type)?, read(map.value_type)?)));
                Value::Map(entries.collect::<thrift::Result<_>>()?)
            }
            TType::Struct => {
                let mut fields = BTreeMap::new();
                loop {
                    let field = self.input.read_field_begin()?;
                    let Some(id) = field.id.filter(|_| field.field_type != TType::Stop) else {
                        break Value::Struct(fields);
                    };
                    fields.insert(id, self.read(field.field_type, depth + 1)?);
                }
            }
            other => self.input.skip(other).map(|()| Value::Other)?,
        })
    }
}
