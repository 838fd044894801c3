//! `skein chat` on a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::process::Child;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use crate::support::process::{Server, skein};
use crate::support::{assert_mentions, counting};

/// The line editor turns bracketed paste on as it begins to read a line, and off when it has one.
const READING: &str = "\x1b[?2004h";
const DONE_READING: &str = "\x1b[?2004l";
const CTRL_C: &str = "\x03";
const UP: &str = "\x1b[A";

struct Terminal {
    /// Dropping it kills the process.
    process: Server,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
    unread: String,
}

impl Terminal {
    fn open(home: &Path, args: &[&str]) -> Self {
        let (keyboard, line) = open_pty();
        let mut command = skein(&["chat", "--temperature", "0"]);
        command.args(args).env("TERM", "xterm").env("XDG_STATE_HOME", home);
        let child: Child =
            command.stdin(line.try_clone().unwrap()).stdout(line.try_clone().unwrap()).stderr(line).spawn().unwrap();
        let (sender, screen) = channel();
        let mut output = keyboard.try_clone().unwrap();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                let _ = sender.send(buffer[..length].to_vec());
            }
        });
        let mut terminal =
            Self { process: Server { child, address: String::new() }, keyboard, screen, unread: String::new() };
        terminal.read_to(READING);
        terminal
    }

    /// What is shown before this text.
    fn read_to(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.clone().split_once(text) {
                self.unread = after.to_owned();
                return before.to_owned();
            }
            let bytes = self.screen.recv_timeout(Duration::from_secs(120));
            self.unread +=
                &String::from_utf8_lossy(&bytes.unwrap_or_else(|_| panic!("no {text:?} in {:?}", self.unread)));
        }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line, and gives all that is shown until the next prompt.
    fn enter(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.read_to(DONE_READING);
        self.read_to(READING).trim().replace("\r\n", "\n")
    }

    async fn leave(mut self, keys: &str) {
        self.press(keys);
        assert!(self.process.exit().await);
    }
}

#[allow(unsafe_code)]
fn open_pty() -> (File, OwnedFd) {
    let (mut ours, mut theirs) = (0, 0);
    let mut size = libc::winsize { ws_row: 24, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are valid or null, and once the call has succeeded, nothing else owns the two descriptors.
    unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, std::ptr::null_mut(), std::ptr::null_mut(), &raw mut size), 0);
        (File::from_raw_fd(ours), OwnedFd::from_raw_fd(theirs))
    }
}

#[tokio::test]
async fn commands_change_the_conversation_and_never_reach_the_model() {
    let home = tempfile::tempdir().unwrap();
    let mut chat = Terminal::open(home.path(), &[]);
    assert_mentions(&chat.enter("/help"), &["/set", "/system", "/retry", "/save", "/load", "/clear", "/bye"]);
    assert_mentions(&chat.enter("/hepl"), &["no command /hepl"]);
    assert_mentions(&chat.enter("/retry"), &["no message"]);

    chat.enter("/set max-tokens 4");
    assert!(chat.enter("Count to 9.").starts_with("1, 2\n"));
    for (setting, cause) in
        [("top-p 7", "top_p"), ("seed many", "many"), ("n 2", "no setting"), ("think maybe", "on or off")]
    {
        assert_mentions(&chat.enter(&format!("/set {setting}")), &["error", cause]);
    }
    assert_eq!(chat.enter("/set"), "max-tokens 4");
    chat.enter("/set max-tokens default");
    chat.enter("/set verbose");
    // The prompt is as long as it was for the first message, so the first answer has been taken back.
    assert_mentions(&chat.enter("/retry"), &[&counting(9), "(46 prompt tokens", "tokens a second"]);

    chat.enter("/clear");
    chat.enter("/system Be brief.");
    assert_eq!(chat.enter("/system"), "Be brief.");
    let length = 46 + "System: Be brief.\n\n".len();
    assert_mentions(&chat.enter("Count to 9."), &[&format!("({length} prompt tokens")]);
    chat.leave("/bye\r").await;
}

#[tokio::test]
async fn states_and_typed_lines_outlive_the_process() {
    let home = tempfile::tempdir().unwrap();
    let mut chat = Terminal::open(home.path(), &[]);
    assert_mentions(&chat.enter("/save monday"), &["nothing to save"]);
    chat.enter("My name is Marika.");
    assert_mentions(&chat.enter("/save monday"), &["Saved"]);
    chat.enter("/clear");
    assert_eq!(chat.enter("Count to 4."), counting(4));
    assert_mentions(&chat.enter("/save monday"), &["another state is named"]);
    chat.enter("Count to 5.");
    chat.leave("\x04").await;

    let mut chat = Terminal::open(home.path(), &[]);
    assert_eq!(chat.enter(UP), counting(5));
    assert_mentions(&chat.enter("/load tuesday"), &["no state"]);
    chat.enter("/load monday");
    let before = chat.enter("/load");
    assert_eq!(chat.enter("What is my name?"), "Your name is Marika.");
    // The state that the conversation goes on from is replaced by a longer one.
    assert_mentions(&chat.enter("/save monday"), &["Saved"]);
    let after = chat.enter("/load");
    assert!(after.starts_with("monday") && after.lines().count() == 1 && after != before, "{after}");
    assert_eq!(chat.enter("Count to 3."), counting(3));
    chat.leave("/bye\r").await;

    let history = || std::fs::read_to_string(home.path().join("skein/history")).unwrap();
    let kept = history();
    let mut chat = Terminal::open(home.path(), &["--no-history"]);
    chat.enter("Count to 6.");
    chat.leave("/bye\r").await;
    assert_eq!(history(), kept);
}

#[tokio::test]
async fn a_message_may_have_several_lines_and_ctrl_c_clears_one() {
    let home = tempfile::tempdir().unwrap();
    let mut chat = Terminal::open(home.path(), &["--verbose", "--max-tokens", "30"]);
    assert_mentions(&chat.enter(&format!("half a thought{CTRL_C}Count to 9.")), &[&counting(9), "(46 prompt tokens"]);
    // Each is one message, with a line break and three more letters.
    for keys in ["\"\"\"Hi.\rCount to 9.\r\"\"\"", "Hi.\x1b\rCount to 9.", "\x1b[200~Hi.\rCount to 9.\x1b[201~"] {
        chat.enter("/clear");
        assert_mentions(&chat.enter(keys), &["(50 prompt tokens"]);
    }

    chat.enter("/clear");
    chat.enter("/set max-tokens 60000");
    chat.enter("/set logit-bias 123=100");
    chat.press("Count to 9.\r");
    chat.read_to("zzz");
    chat.process.signal("INT");
    assert_mentions(&chat.read_to(READING), &["Stopped", "/retry"]);
    chat.enter("/set logit-bias default");
    assert_mentions(&chat.enter("/retry"), &[&counting(9), "(46 prompt tokens"]);

    chat.press(CTRL_C);
    assert_mentions(&chat.read_to(READING), &["To leave"]);
    chat.leave(CTRL_C).await;
}
