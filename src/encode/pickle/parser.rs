//! Parses pickle protocols 2 to 5 into a graph. Calls are recorded, and never made.

use bstr::ByteSlice;
use bytes::Buf;
use foldhash::HashMap;

use super::opcode::*;
use crate::encode::Value;

/// An index into [`Graph::nodes`].
pub type NodeIndex = usize;

pub enum NodeKind {
    Scalar(Value),
    /// A class or function, as `module.name`.
    Global(String),
    /// A list or a tuple.
    Sequence,
    Set,
    Dict,
    Call {
        callable: NodeIndex,
        arguments: NodeIndex,
        state: Option<NodeIndex>,
    },
}

pub struct Node {
    pub kind: NodeKind,
    /// For a dict, keys alternate with values.
    pub children: Vec<NodeIndex>,
}

/// Nodes can be shared, and can form cycles.
#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub root: NodeIndex,
}

/// Each method returns `None` for invalid input.
#[derive(Default)]
struct Parser<'a> {
    remaining: &'a [u8],
    nodes: Vec<Node>,
    stack: Vec<NodeIndex>,
    /// The length of `stack` at each open `MARK`.
    marks: Vec<usize>,
    memo: HashMap<usize, NodeIndex>,
}

pub fn parse_graph(bytes: &[u8]) -> Option<Graph> {
    let mut parser = Parser { remaining: bytes.strip_suffix(&[STOP])?, ..Parser::default() };
    while let Ok(opcode) = parser.remaining.try_get_u8() {
        parser.execute_opcode(opcode)?;
    }
    Some(Graph { root: parser.stack.pop()?, nodes: parser.nodes })
}

impl<'a> Parser<'a> {
    fn execute_opcode(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            PROTO => _ = self.read_unsigned(1)?,
            FRAME => _ = self.read_unsigned(8)?,
            MARK => self.marks.push(self.stack.len()),
            POP => _ = self.stack.pop()?,
            POP_MARK => _ = self.pop_to_mark()?,
            MEMOIZE | BINPUT | LONG_BINPUT => {
                let memo_index = self.read_memo_index(opcode)?;
                self.memo.insert(memo_index, *self.stack.last()?);
            }
            BINGET | LONG_BINGET => {
                let memo_index = self.read_memo_index(opcode)?;
                self.stack.push(*self.memo.get(&memo_index)?);
            }
            APPEND | SETITEM | APPENDS | SETITEMS | ADDITEMS => {
                let children = self.pop_operands(opcode)?;
                self.nodes[*self.stack.last()?].children.extend(children);
            }
            BUILD => {
                let new_state = self.stack.pop();
                let NodeKind::Call { state, .. } = &mut self.nodes[*self.stack.last()?].kind else { return None };
                *state = new_state;
            }
            _ => {
                let children = self.pop_operands(opcode)?;
                let kind = self.parse_node_kind(opcode)?;
                self.stack.push(self.nodes.len());
                self.nodes.push(Node { kind, children });
            }
        }
        Some(())
    }

    /// Removes the items that `opcode` puts into a container.
    fn pop_operands(&mut self, opcode: u8) -> Option<Vec<NodeIndex>> {
        let count = match opcode {
            APPENDS | SETITEMS | ADDITEMS | TUPLE | FROZENSET => return self.pop_to_mark(),
            APPEND => 1,
            SETITEM => 2,
            TUPLE1..=TUPLE3 => usize::from(opcode - TUPLE1) + 1,
            _ => 0,
        };
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<NodeIndex>> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len())?;
        Some(self.stack.split_off(start))
    }

    fn parse_node_kind(&mut self, opcode: u8) -> Option<NodeKind> {
        Some(match opcode {
            EMPTY_LIST | EMPTY_TUPLE | TUPLE | TUPLE1..=TUPLE3 => NodeKind::Sequence,
            EMPTY_SET | FROZENSET => NodeKind::Set,
            EMPTY_DICT => NodeKind::Dict,
            GLOBAL => NodeKind::Global(format!("{}.{}", self.read_line()?, self.read_line()?)),
            STACK_GLOBAL => {
                let name = self.pop_identifier()?;
                NodeKind::Global(format!("{}.{name}", self.pop_identifier()?))
            }
            REDUCE | NEWOBJ => {
                let arguments = self.stack.pop()?;
                NodeKind::Call { callable: self.stack.pop()?, arguments, state: None }
            }
            _ => NodeKind::Scalar(self.parse_scalar(opcode)?),
        })
    }

    fn parse_scalar(&mut self, opcode: u8) -> Option<Value> {
        Some(match opcode {
            NONE => Value::Null,
            NEWTRUE | NEWFALSE => Value::Bool(opcode == NEWTRUE),
            BININT => Value::Int(self.remaining.try_get_i32_le().ok()?.into()),
            BININT1 => Value::Int(self.read_unsigned(1)? as i64),
            BININT2 => Value::Int(self.read_unsigned(2)? as i64),
            LONG1 => convert_long(self.read_sized(1)?),
            BINFLOAT => Value::Float(self.remaining.try_get_f64().ok()?),
            SHORT_BINUNICODE => Value::Text(self.read_sized(1)?.to_str_lossy().into()),
            BINUNICODE => Value::Text(self.read_sized(4)?.to_str_lossy().into()),
            SHORT_BINBYTES => Value::Bytes(self.read_sized(1)?.into()),
            BINBYTES => Value::Bytes(self.read_sized(4)?.into()),
            BYTEARRAY8 => Value::Bytes(self.read_sized(8)?.into()),
            _ => return None,
        })
    }

    /// The length is limited, because the memo lets a short input name one string many times.
    fn pop_identifier(&mut self) -> Option<String> {
        match &self.nodes[self.stack.pop()?].kind {
            NodeKind::Scalar(Value::Text(text)) if text.len() <= u8::MAX.into() => Some(text.clone()),
            _ => None,
        }
    }

    fn read_memo_index(&mut self, opcode: u8) -> Option<usize> {
        match opcode {
            MEMOIZE => Some(self.memo.len()),
            BINPUT | BINGET => self.read_unsigned(1),
            _ => self.read_unsigned(4),
        }
    }

    fn read_unsigned(&mut self, width: usize) -> Option<usize> {
        self.remaining.try_get_uint_le(width).ok()?.try_into().ok()
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn read_sized(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.read_unsigned(width)?;
        self.remaining.split_off(..length)
    }

    fn read_line(&mut self) -> Option<&'a str> {
        let (line, suffix) = self.remaining.split_once_str("\n")?;
        self.remaining = suffix;
        line.to_str().ok()
    }
}

/// Converts a little-endian integer in two's complement. One that exceeds 128 bits stays bytes.
fn convert_long(bytes: &[u8]) -> Value {
    let is_negative = bytes.last().is_some_and(|byte| byte.cast_signed() < 0);
    let significant_bytes = if is_negative { bytes } else { bytes.strip_suffix(&[0]).unwrap_or(bytes) };
    let mut extended = [if is_negative { u8::MAX } else { 0 }; 16];
    let Some(low_bytes) = extended.get_mut(..significant_bytes.len()) else { return Value::Bytes(bytes.into()) };
    low_bytes.copy_from_slice(significant_bytes);
    let digits =
        if is_negative { i128::from_le_bytes(extended).to_string() } else { u128::from_le_bytes(extended).to_string() };
    Value::parse_integer(&digits).unwrap_or(Value::JsonNumber(digits))
}
