//! Runs a driver on its own thread, so that every wait for its server has a deadline and obeys the stop flag.
//!
//! The client libraries block in name resolution, handshakes and reads, and cannot be interrupted. A thread that
//! misses a deadline is abandoned, and ends when its server replies or its socket fails.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};

use super::TransactionSnapshot;
use super::address::Timeouts;
use super::driver::{DatabaseError, Driver, Query, QueryKind, RoleEvidence, RowCallback};
use crate::common::deadline::{DEADLINE_POLL_INTERVAL, WaitDeadline, WaitError};
use crate::encode::Value;

/// Rows cross between the threads in chunks of about this size.
const CHUNK_BYTES: usize = 256 << 10;
/// A slow scan's chunks are sent early, because each one restarts the reply timeout.
const MAX_CHUNK_DELAY: Duration = Duration::from_millis(200);
const MAX_QUEUED_CHUNKS: usize = 2;
/// How long to wait for an orderly disconnection, without which servers log a warning.
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(200);

type Task = Box<dyn FnOnce(&mut dyn Driver) + Send>;

enum QueryEvent {
    Rows(Vec<Value>),
    Finished(Result<(), DatabaseError>),
}

pub struct DriverThread {
    /// Dropping it ends the thread.
    task_sender: Option<Sender<Task>>,
    /// Receives the result of connecting, and disconnects when the thread ends.
    status_receiver: Receiver<Result<(), DatabaseError>>,
    timeouts: Timeouts,
}

fn receive_message<T>(receiver: &Receiver<T>, timeout: Duration) -> Result<Result<T, WaitError>, DatabaseError> {
    let deadline = WaitDeadline::from_timeout(timeout);
    loop {
        match receiver.recv_timeout(DEADLINE_POLL_INTERVAL) {
            Ok(message) => return Ok(Ok(message)),
            Err(RecvTimeoutError::Disconnected) => return Err(DatabaseError::Permanent("the driver panicked".into())),
            Err(RecvTimeoutError::Timeout) => {}
        }
        if let Err(error) = deadline.check_expiry() {
            return Ok(Err(error));
        }
    }
}

/// Stops when `sender` is disconnected.
fn send_rows(driver: &mut dyn Driver, query: &Query, sender: &Sender<QueryEvent>) {
    let mut chunk = Vec::new();
    let mut chunk_bytes = 0;
    let mut send_time = Instant::now();
    let result = driver.execute_query(query, &mut |row| {
        chunk_bytes += row.estimate_size();
        chunk.push(row);
        if chunk_bytes < CHUNK_BYTES && (query.kind == QueryKind::Lookup || send_time.elapsed() < MAX_CHUNK_DELAY) {
            return ControlFlow::Continue(());
        }
        chunk_bytes = 0;
        send_time = Instant::now();
        match sender.send(QueryEvent::Rows(std::mem::take(&mut chunk))) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    });
    let _ = sender.send(QueryEvent::Rows(chunk));
    let _ = sender.send(QueryEvent::Finished(result));
}

impl DriverThread {
    pub fn connect<D: Driver>(
        timeouts: Timeouts,
        connect: impl FnOnce() -> Result<D, DatabaseError> + Send + 'static,
    ) -> Result<DriverThread, DatabaseError> {
        let (task_sender, task_receiver) = unbounded::<Task>();
        let (status_sender, status_receiver) = bounded(1);
        std::thread::spawn(move || match connect() {
            Ok(mut driver) => {
                let _ = status_sender.send(Ok(()));
                for task in task_receiver {
                    task(&mut driver);
                }
            }
            Err(error) => drop(status_sender.send(Err(error))),
        });
        receive_message(&status_receiver, timeouts.get_connect_timeout())???;
        Ok(DriverThread { task_sender: Some(task_sender), status_receiver, timeouts })
    }

    /// If the thread has ended, `task` is dropped, which disconnects its reply channel.
    fn submit_task(&self, task: impl FnOnce(&mut dyn Driver) + Send + 'static) {
        if let Some(sender) = &self.task_sender {
            let _ = sender.send(Box::new(task));
        }
    }

    fn call_driver<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut dyn Driver) -> Result<T, DatabaseError> + Send + 'static,
    ) -> Result<T, DatabaseError> {
        let (sender, receiver) = bounded(1);
        self.submit_task(move |driver| drop(sender.send(operation(driver))));
        receive_message(&receiver, self.timeouts.get_reply_timeout())??
    }
}

impl Driver for DriverThread {
    fn execute_query(&mut self, query: &Query, on_row: RowCallback) -> Result<(), DatabaseError> {
        let (sender, receiver) = bounded(MAX_QUEUED_CHUNKS);
        let task_query = query.clone();
        self.submit_task(move |driver| send_rows(driver, &task_query, &sender));
        loop {
            let event = match receive_message(&receiver, self.timeouts.get_reply_timeout())? {
                // The server may still be running the scan, so a retry would add a second one.
                Err(WaitError::TimedOut(_)) if query.kind == QueryKind::Scan => Err(DatabaseError::Abandoned),
                result => result.map_err(DatabaseError::from),
            };
            match event? {
                QueryEvent::Finished(result) => return result,
                QueryEvent::Rows(rows) => {
                    if rows.into_iter().try_for_each(&mut *on_row).is_break() {
                        return Ok(());
                    }
                }
            }
        }
    }

    fn detect_role(&mut self) -> Result<RoleEvidence, DatabaseError> {
        self.call_driver(|driver| driver.detect_role())
    }

    fn list_write_transactions(&mut self) -> Result<TransactionSnapshot, DatabaseError> {
        self.call_driver(|driver| driver.list_write_transactions())
    }

    fn has_full_table_scan(&mut self, query: &Query) -> Result<bool, DatabaseError> {
        let query = query.clone();
        self.call_driver(move |driver| driver.has_full_table_scan(&query))
    }

    fn collect_schema_rows(&mut self) -> Result<Vec<Value>, DatabaseError> {
        self.call_driver(|driver| driver.collect_schema_rows())
    }
}

impl Drop for DriverThread {
    fn drop(&mut self) {
        self.task_sender = None;
        let _ = self.status_receiver.recv_timeout(DISCONNECT_TIMEOUT);
    }
}
