//! The samples are what the commands in their README make. `UPDATE=1 cargo test --test packets samples` remakes them.

use std::fs;

use crate::common::{expect, genz, root};

#[test]
fn the_samples_and_their_decodings_are_current() {
    let (samples, scratch) = (root().join("pcap-samples"), tempfile::tempdir().unwrap());
    let readme = fs::read_to_string(samples.join("README.md")).unwrap();
    let commands: Vec<&str> =
        readme.split('`').filter_map(|code| code.strip_prefix("genz ")).filter(|c| c.contains("--capture ")).collect();
    let captures = fs::read_dir(&samples)
        .unwrap()
        .filter(|file| file.as_ref().unwrap().path().extension().is_some_and(|e| e == "pcapng"));
    let update = std::env::var_os("UPDATE").is_some();
    assert!(update || captures.count() == commands.len());

    for command in commands {
        let (command, name) = command.rsplit_once(' ').unwrap();
        let (kept, made) = (samples.join(name), scratch.path().join(name));
        expect(genz().current_dir(&samples).args(command.split(' ')).arg(&made), i32::from(command.contains("abort ")));
        let decoding = expect(genz().arg("decode").arg(&made), 0).0;
        if update {
            fs::copy(&made, &kept).and_then(|_| fs::write(kept.with_extension("txt"), &decoding)).unwrap();
        }
        let advice = "differs; if that is meant, run UPDATE=1 cargo test --test packets samples";
        assert_eq!(fs::read_to_string(kept.with_extension("txt")).unwrap(), decoding, "{name} {advice}");
        assert!(fs::read(&kept).unwrap() == fs::read(&made).unwrap(), "{name} {advice}");
        expect(genz().arg("conform").arg(&made), i32::from(name == "damaged.pcapng"));
    }
}
