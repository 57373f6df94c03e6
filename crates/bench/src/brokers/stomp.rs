//! A minimal STOMP client as the bare peer, because no Rust STOMP library pipelines its sends.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::net::TcpStream;
use std::time::Instant;

use lina_testbed::Kind;

use super::{BODY_SIZE, Job, MESSAGE_ID};
use crate::measure::Sample;
use crate::support::generate_text;

const BATCH_SIZE: u64 = 1000;
/// The number of further batches that are sent before a batch's receipt is read.
const RECEIPT_LAG: u64 = 3;

struct Client {
    reader: BufReader<TcpStream>,
    writer: BufWriter<TcpStream>,
    frame_buffer: Vec<u8>,
    destination: String,
}

impl Client {
    fn open(job: Job) -> Self {
        let socket = TcpStream::connect(job.address()).unwrap();
        socket.set_nodelay(true).unwrap();
        let prefix = if job.kind == Kind::HornetQ { "jms.queue." } else { "/queue/" };
        let mut client = Self {
            reader: BufReader::with_capacity(128 << 10, socket.try_clone().unwrap()),
            writer: BufWriter::with_capacity(128 << 10, socket),
            frame_buffer: Vec::new(),
            destination: format!("{prefix}{}", job.queue),
        };

        let connect = "CONNECT\naccept-version:1.2\nhost:bare\nlogin:admin\npasscode:hunter:2";
        client.write_frame(connect, "");
        client.read_frame();
        client
    }

    /// Buffers a frame. `head` is the command and the headers.
    fn write_frame(&mut self, head: &str, body: &str) {
        write!(self.writer, "{head}\n\n{body}\0").unwrap();
    }

    /// Reads the next frame. Flushes the buffered writes first if the read could block.
    fn read_frame(&mut self) -> &str {
        if !self.reader.buffer().contains(&0) {
            self.writer.flush().unwrap();
        }
        self.frame_buffer.clear();
        self.reader.read_until(0, &mut self.frame_buffer).unwrap();
        let frame = str::from_utf8(&self.frame_buffer).unwrap().trim_start();
        assert!(!frame.is_empty() && !frame.starts_with("ERROR"), "{frame}");
        frame
    }
}

/// Requests one receipt per batch, with four batches in flight. On ActiveMQ, each batch is a
/// transaction.
pub fn measure_send(job: Job) -> Sample {
    let mut client = Client::open(job);
    let body = generate_text(BODY_SIZE);

    let started = Instant::now();
    let send_head = format!(
        "SEND\ndestination:{}\npersistent:true\nid:{MESSAGE_ID}\ncontent-type:application/json",
        client.destination
    );
    let batch_count = job.message_count / BATCH_SIZE;
    for batch_index in 0..batch_count + RECEIPT_LAG {
        if batch_index < batch_count && job.kind == Kind::ActiveMq {
            let send_head = format!("{send_head}\ntransaction:{batch_index}");
            client.write_frame(&format!("BEGIN\ntransaction:{batch_index}"), "");
            for _ in 0..BATCH_SIZE {
                client.write_frame(&send_head, &body);
            }
            client.write_frame(&format!("COMMIT\ntransaction:{batch_index}\nreceipt:0"), "");
        } else if batch_index < batch_count {
            for _ in 1..BATCH_SIZE {
                client.write_frame(&send_head, &body);
            }
            client.write_frame(&format!("{send_head}\nreceipt:0"), &body);
        }
        if batch_index >= RECEIPT_LAG {
            client.read_frame();
        }
    }
    job.create_sample(started)
}

/// ActiveMQ gets cumulative acks, and needs two of them for each page of 200 messages. HornetQ
/// gets individual acks, because it stalls with cumulative ones.
pub fn measure_consume(job: Job) -> Sample {
    let mut client = Client::open(job);
    let (ack_mode, ack_batch_size) =
        if job.kind == Kind::ActiveMq { ("client", 100) } else { ("client-individual", 1) };
    let subscribe = format!(
        "SUBSCRIBE\nid:0\ndestination:{}\nack:{ack_mode}\nactivemq.prefetchSize:1024",
        client.destination
    );
    client.write_frame(&subscribe, "");

    let mut started = None;
    for received_count in 1..=job.message_count as usize {
        let frame = client.read_frame();
        started.get_or_insert_with(Instant::now);
        if received_count % ack_batch_size == 0 {
            let ack_id = frame.lines().find_map(|line| line.strip_prefix("ack:")).unwrap();
            let ack = format!("ACK\nid:{ack_id}");
            client.write_frame(&ack, "");
        }
    }
    job.create_sample(started.unwrap())
}
