//! Brings a member through its program, one post after another.

use genz_wire::collective::Skew;

use super::parent::Style;
use super::watch::{Life, Program};
use super::{memory, skew};
use crate::conform::live::outcome::{Stop, TestResult, needs};
use crate::conform::live::tester::Tester;

impl Tester<'_> {
    /// Starts the member afresh, and says whether the tester can.
    pub fn restart_member(&mut self) -> bool {
        let has_started = self.restart();
        if has_started {
            self.member().life = Life::default();
        }
        has_started
    }

    /// Brings the member to a post that `fits`, and gives its index. `what` says which, if there is none.
    ///
    /// It prefers one that `followers` more come after, and has had none of its answers.
    pub fn reach(&mut self, what: &str, followers: usize, fits: impl Fn(&Program, usize) -> bool) -> TestResult<usize> {
        self.member().life.bait = None;
        // A life that has lasted long may soon time out.
        let age = self.heard_at.map(|heard| (self.now() - heard).as_nanos());
        let is_old = age > self.plan.timeout_ns.map(|timeout| u128::from(timeout) / 4).or(Some(u128::MAX));
        let choose = |program: &Program, from: usize| {
            let all = || (from..program.posts.len().min(program.reach)).filter(|&index| fits(program, index));
            all().find(|index| index + followers < program.posts.len().min(program.reach)).ok_or_else(|| all().next())
        };
        let current = self.member().current();
        if self.is_spoiled || is_old || choose(self.member(), current).is_err() {
            let has_any = choose(self.member(), 0) != Err(None) || self.frames == 0;
            needs(has_any || !self.starts_node, &format!("the program posts no {what} that it can finish"))?;
            needs(self.restart_member() || !self.is_spoiled, "without --start, nothing follows a failure")?;
        }
        let current = self.member().current();
        if !self.member().is_known && current >= self.member().posts.len() {
            let posted = self.await_post(current);
            needs(posted.is_ok() || current < 2, "without --start, the program must post more collectives")?;
            posted?;
        }
        let index = choose(self.member(), current).or_else(|any| any.ok_or(()));
        let index = index.map_err(|()| Stop::NotChecked(format!("it needs --start and --scenario, and a {what}")))?;
        (current..index).try_for_each(|earlier| self.play(earlier, Style::InOrder))?;
        self.await_post(index)?;
        Ok(index)
    }

    /// Waits until the member has sent something of a post, and the tester knows what it is.
    pub fn await_post(&mut self, index: usize) -> TestResult {
        let has_come = self.until(None, |tester| {
            tester.recover_unseen();
            tester.member().life.entered.contains(&index) && index < tester.member().posts.len()
        });
        let (number, frames) = (self.member().number(index), self.frames);
        if has_come {
            Ok(())
        } else {
            Err(format!("no request of collective {number} came (after frame {frames})").into())
        }
    }

    /// Carries one post to its end, with every member on time.
    pub fn play(&mut self, index: usize, style: Style) -> TestResult {
        if self.member().life.over.contains(&index) {
            return Ok(());
        }
        if self.member().posts.get(index).is_none_or(|post| post.params.skew != Skew::Solo) {
            self.await_post(index)?;
        }
        let stream = self.member().stream(index);
        match stream.post.params.skew {
            Skew::Wait if stream.post.is_by_reference() => memory::play(self, index, |_, _| Ok(())),
            Skew::Wait => self.finish_stream(index, &stream, style),
            _ => skew::play(self, index, None),
        }
    }
}
