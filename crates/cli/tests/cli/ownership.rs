//! The owner of the files that a command creates when it runs as root.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use lina_testbed::wait_until;

use crate::support::*;

const OWNER_ID: u32 = 54_321;

fn assert_owned_recursively(path: &Path) {
    let metadata = path.symlink_metadata().unwrap();
    assert_eq!((metadata.uid(), metadata.gid()), (OWNER_ID, OWNER_ID), "{}", path.display());
    if metadata.is_dir() {
        for entry in std::fs::read_dir(path).unwrap() {
            assert_owned_recursively(&entry.unwrap().path());
        }
    }
}

#[test]
#[ignore = "needs root"]
fn files_created_as_root_belong_to_directory_owner() {
    let cli = CliFixture::with_config("blob_store = 'data/blobs'\nblob_threshold = '2KiB'");
    let data_directory = cli.path("data");
    std::fs::create_dir(&data_directory).unwrap();
    std::os::unix::fs::chown(&data_directory, Some(OWNER_ID), Some(OWNER_ID)).unwrap();

    cli.run_checked(&format!("send q {}", "x".repeat(4096)));
    cli.run("send q expired --ttl 0s").assert_exit(3, "parked");
    cli.run_checked("work q --attempts 1 --idle 200ms -- exit 1");
    cli.run("dead replay q").assert_exit(0, "replayed 2");

    // A killed consumer does not delete its named pipe or SQLite's `-wal` and `-shm` files.
    let consumer = cli.spawn("work idle -- true");
    wait_until("the consumer has subscribed", || cli.get_broker_field("idle", "consumers") == 1);
    drop(consumer);

    assert!(
        data_directory.join("blobs").is_dir()
            && data_directory.join("queue/queue.db-wal").is_file()
    );
    assert_owned_recursively(&data_directory);
}
