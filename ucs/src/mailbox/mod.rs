//! How another process asks this one a question, with no socket, file or signal.
//!
//! A process keeps two descriptors: a pipe, its *bell*, and a memory file, its *letter*. An asker
//! opens both through `/proc/PID/fd`, writes a byte to the bell, and reads the letter once the async
//! thread has rewritten it. The letter's name is `rucx-status-VERSION-BELL`.
//!
//! So the kernel decides who may ask, as it does for a debugger, and namespaces stand in nobody's
//! way. There is no name for a stranger to take, and the process keeps nothing for an asker.
//!
//! ```text
//! begun u64 | written u64 | length u64 | answer
//! ```
//!
//! `begun` counts the answers that were begun. `written` is the number of the one that the letter
//! holds, or 0 while it changes.

mod ask;
mod serve;

pub use ask::{Mailbox, Question};
pub use serve::{Round, serve};

const NAME: &str = "rucx-status-";
const BEGUN: u64 = 0;
const WRITTEN: u64 = 8;
const HEAD: u64 = 24;

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    fn answer(question: &Question) -> Vec<u8> {
        let start = Instant::now();
        loop {
            if let Some(answer) = question.answer().unwrap() {
                return answer;
            }
            assert!(start.elapsed() < Duration::from_secs(30));
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn each_asker_gets_a_whole_answer_that_was_begun_after_it_asked() {
        let mut count = 0;
        let task = serve(7, move |round| {
            count += u8::from(round == Round::First);
            (round != Round::First).then(|| vec![count; 1000 * usize::from(count % 3 + 1)])
        });
        let found = Mailbox::find(std::process::id()).unwrap();
        let [mailbox] = &found[..] else { panic!("{} mailboxes", found.len()) };
        assert_eq!(mailbox.version(), 7);
        let ask_often = || {
            let mut last = 0;
            for _ in 0..5 {
                let _never_read = mailbox.ask().unwrap();
                let answer = answer(&mailbox.ask().unwrap());
                assert!(answer[0] > last);
                last = answer[0];
                assert_eq!(answer, vec![last; 1000 * usize::from(last % 3 + 1)]);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(ask_often)));
        drop(task);
    }
}
