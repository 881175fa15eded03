//! The Rust API, with each program run in virtual time and on namespaces.

#[path = "../machine/mod.rs"]
mod machine;
mod records;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};

use genz_lab::program::{Count, Error, ErrorKind, Located, MaxLoc, Member, Options, launch};
use genz_lab::scenario::Driver;
use genz_lab::{Activate, Algorithm, Filter, Op, Scenario, Skew, Span};

const LATE: Span = Span::from_ms(300);

/// Runs a program on four ranks under these drivers, with these settings. Every rank must succeed.
fn check_under<F>(drivers: &[Driver], settings: &[(&str, &str)], program: impl Fn(Member) -> F + Sync)
where
    F: Future<Output = Result<(), Error>>,
{
    for &driver in drivers.iter().filter(|&&driver| driver == Driver::Sim || machine::has_namespaces()) {
        let mut scenario = Scenario::new("tree:2x2");
        scenario.driver = driver;
        settings.iter().for_each(|(key, value)| scenario.set(key, value).unwrap());
        assert_eq!(launch(&scenario, &program).unwrap(), vec![Ok(()); 4], "{driver}");
    }
}

fn check<F: Future<Output = Result<(), Error>>>(program: impl Fn(Member) -> F + Sync) {
    check_under(&[Driver::Sim, Driver::Veth], &[], program);
}

fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

async fn every_collective(member: Member) -> Result<(), Error> {
    let world = member.world().await?;
    let rank = world.rank() as i32;
    let at = |root: i32, data: &[i32]| if rank == root { data.to_vec() } else { Vec::new() };
    let blocks = [0, 1, 2, 3].map(|to| 10 * rank + to);
    assert_eq!(world.barrier().await?.responders, 4);
    assert_eq!(*world.broadcast(2, &[rank; 3]).await?, [2; 3]);
    assert_eq!(*world.scatter(1, &at(1, &blocks), 1).await?, [10 + rank]);
    assert_eq!(*world.gather(3, &[rank]).await?, at(3, &[0, 1, 2, 3]));
    assert_eq!(*world.all_gather(&[rank]).await?, [0, 1, 2, 3]);
    assert_eq!(*world.all_to_all(&blocks).await?, [0, 10, 20, 30].map(|from| from + rank));
    assert_eq!(*world.reduce(1, &[rank, -rank], Op::Min).await?, at(1, &[0, -3]));
    assert_eq!(*world.reduce_scatter(&blocks, Op::Sum).await?, [60 + 4 * rank]);
    assert_eq!(*world.map_reduce(0, &[rank], (Filter::Gt, 1), Op::Sum).await?, at(0, &[5]));
    assert_eq!(*world.all_map_reduce(&[rank], (Filter::Ne, 2), Count).await?, [3]);
    assert_eq!(*world.all_reduce(&[f64::from(rank % 2)], MaxLoc).await?, [Located { value: 1.0, rank: 1 }]);
    assert!(world.all_reduce(&[f32::MAX], Op::Sum).await?.overflow);
    for algorithm in [Algorithm::Accelerator, Algorithm::Ring] {
        let group = world.with(options(|options| options.algorithm = algorithm));
        assert!(*group.all_reduce(&vec![rank; 50_000], Op::Sum).await? == vec![6; 50_000]);
    }
    Ok(())
}

#[test]
fn every_collective_gives_its_result() {
    check(every_collective);
    check_under(&[Driver::Sim], &[("loss", "0.05"), ("reorder", "0.05")], every_collective);
    check_under(&[Driver::Sim], &[("accelerators", "none")], every_collective);
}

#[test]
fn groups_split_and_their_requests_overlap() {
    check(async |member| {
        let world = member.world().await?;
        for _ in 0..3 {
            let half = world.split(world.rank() % 2, -(world.rank() as i32)).await?;
            assert_eq!(half.ranks(), [world.rank() % 2 + 2, world.rank() % 2]);
            let both = |step| [world.all_reduce(&[step], Op::Sum), half.all_reduce(&[step], Op::Sum)];
            let requests: Vec<_> = (0..20).map(both).collect();
            for (step, [of_four, of_two]) in requests.into_iter().enumerate().rev() {
                assert_eq!((of_four.await?[0], of_two.await?[0]), (4 * step as u32, 2 * step as u32));
            }
        }
        Ok(())
    });
}

#[test]
fn messages_match_by_sender_and_tag() {
    check(async |member| {
        let world = member.world().await?;
        let (next, previous) = ((world.rank() + 1) % 4, (world.rank() + 3) % 4);
        let sends =
            [world.send(next, 1, &vec![7u64; 20_000]), world.send(next, 2, &[1u8, 2]), world.send(next, 3, &[0u8; 9])];
        assert_eq!(world.receive::<u8>(Some(previous), Some(2), 5).await?.data, [1, 2]);
        let long = world.receive::<u64>(None, None, 20_000).await?;
        assert_eq!((long.from, long.tag, long.data == vec![7; 20_000]), (previous, 1, true));
        let error = world.receive::<u8>(None, None, 8).await.unwrap_err();
        assert_eq!(error.rank(), Some(previous), "{error}");
        for send in sends {
            send.await?;
        }
        Ok(())
    });
}

#[test]
fn a_late_member_leaves_the_others_a_partial_result_or_is_left_out() {
    check(async |member| {
        let world = member.world().await?;
        for (skew, sum) in [(Skew::TwoPhase, 15), (Skew::Quorum, 11)] {
            world.barrier().await?;
            if world.rank() == 2 {
                member.sleep(LATE).await?;
            }
            let mut request =
                world.with(options(|options| options.skew = skew)).all_reduce(&[1 << world.rank()], Op::Sum);
            let partial = request.partial().await.map(|partial| (partial.data, partial.contributors));
            let is_due = skew == Skew::TwoPhase && world.rank() != 2;
            assert_eq!(partial, is_due.then(|| (vec![11], Some(vec![0, 1, 3]))));
            let output = (&mut request).await?;
            assert_eq!((output[0], output.contributors), (sum, Some(vec![0, 1, 3])));
            assert!(request.is_done() && request.partial().await.is_none());
        }
        Ok(())
    });
}

#[test]
fn a_solo_collective_runs_on_what_was_posted_ahead() {
    check(async |member| {
        let world = member.world().await?;
        let solo =
            options(|options| (options.skew, options.activate, options.ahead) = (Skew::Solo, Activate::Root, true));
        let request = world.with(solo).reduce(0, &[world.rank()], Op::Sum);
        // The others enter only when the root tells them that it has the result.
        if world.rank() == 0 {
            request.enter();
            assert_eq!(*request.await?, [6]);
            for rank in 1..4 {
                world.send::<u8>(rank, 0, &[]).await?;
            }
        } else {
            world.receive::<u8>(Some(0), None, 0).await?;
            request.enter();
            request.await?;
        }
        Ok(())
    });
}

#[test]
fn errors_name_their_ranks_and_the_group_works_afterwards() {
    check(async |member| {
        let world = member.world().await?;
        if world.rank() == 1 {
            world.abort();
        }
        let error = world.barrier().await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Aborted, Some(1)), "{error}");

        let op = if world.rank() == 3 { Op::Max } else { Op::Sum };
        assert_eq!(world.all_reduce(&[1], op).await.unwrap_err().kind(), ErrorKind::Mismatch);

        let refused =
            [world.all_reduce(&[1.0], Op::Xor), world.all_to_all(&[1.0; 5]), world.all_reduce(&[1.0], Op::Count)];
        for request in refused.into_iter().chain([world.broadcast(4, &[1.0])]) {
            assert_eq!(request.await.unwrap_err().kind(), ErrorKind::Refused);
        }
        assert_eq!(world.send(4, 0, &[1]).await.unwrap_err().kind(), ErrorKind::Refused);
        for ranks in [&[0, 1, 2, 3, 3][..], &[0, 1, 2, 3, 9], &[]] {
            assert_eq!(member.group(ranks).await.unwrap_err().kind(), ErrorKind::Refused);
        }
        assert_eq!(*world.all_reduce(&[1], Op::Sum).await?, [4]);
        Ok(())
    });
}

#[test]
fn a_timeout_names_who_did_not_come() {
    check_under(&[Driver::Sim], &[], async |member| {
        let member = member.with_timeout(LATE);
        let world = member.world().await?;
        if world.rank() != 2 {
            for error in [world.barrier().await.unwrap_err(), member.world().await.unwrap_err()] {
                assert_eq!((error.kind(), error.missing()), (ErrorKind::Timeout, &[2][..]), "{error}");
            }
        }
        Ok(())
    });
}

#[test]
fn survivors_form_a_group_without_the_dead() {
    check_under(&[Driver::Sim, Driver::Veth], &[("kill", "e3@700ms")], async |member| {
        let world = member.with_timeout(Span::from_ms(2_000)).world().await?;
        if member.rank() == 3 {
            assert_eq!(member.sleep(LATE * 100).await.unwrap_err().kind(), ErrorKind::Disconnected);
            return Ok(());
        }
        assert_eq!(world.barrier().await.unwrap_err().missing(), [3]);
        assert_eq!(member.world().await.unwrap_err().missing(), [3]);
        assert_eq!(*member.group(&[0, 1, 2]).await?.all_reduce(&[1], Op::Sum).await?, [3]);
        Ok(())
    });
}

#[test]
fn routes_leave_a_link_that_fails_and_return_when_it_does() {
    let text = "topology = 'ring:8'\n[[fault]]\nlink = 's0-s1'\ndown = true\nfrom = '1ms'\nuntil = '3ms'";
    let trips = launch(&Scenario::from_toml(text).unwrap(), async |member| {
        let (world, mut trips) = (member.world().await.unwrap(), Vec::new());
        for start in [0, 2, 4].map(Span::from_ms).into_iter().filter(|_| world.rank() < 2) {
            member.sleep(start - member.now()).await.unwrap();
            match world.rank() {
                0 => world.send(1, 0, &[0u8]).await.unwrap(),
                _ => drop(world.receive::<u8>(None, None, 1).await.unwrap()),
            }
            trips.push(member.now() - start);
        }
        trips
    });
    let [before, during, after] = trips.unwrap()[1][..] else { panic!() };
    assert!(during > before * 2 && after == before, "{before}, {during}, {after}");
}

#[test]
fn handlers_run_once() {
    check(async |member| {
        let world = member.world().await?;
        let (by_ch, by_request) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
        let counter = Arc::clone(&by_ch);
        world.set_handler(move |_| _ = counter.fetch_add(1, Ordering::Relaxed));
        for ch in [true, false] {
            let counter = Arc::clone(&by_request);
            let request = world.with(options(|options| options.ch = ch)).broadcast(0, &[5]);
            request.on_completion(move |result| _ = counter.fetch_add(result.unwrap()[0], Ordering::Relaxed));
        }
        while by_request.load(Ordering::Relaxed) < 10 {
            member.sleep(Span::from_ms(1)).await?;
        }
        world.barrier().await?;
        assert_eq!(by_request.load(Ordering::Relaxed), 10);
        assert!(world.rank() == 0 || by_ch.load(Ordering::Relaxed) == 1);
        Ok(())
    });
}

#[test]
fn blocking_works_on_namespaces_and_is_refused_where_it_would_hang() {
    check_under(&[Driver::Veth], &[], async |member| {
        let world = member.world().wait()?.split(0, 0).wait()?;
        assert_eq!(*world.all_reduce(&[2], Op::Product).wait()?, [16]);
        let ((sender, receiver), inner) = (mpsc::channel(), member.clone());
        member.sleep(LATE).on_completion(move |_| sender.send(inner.sleep(LATE).wait()).unwrap());
        assert_eq!(receiver.recv().unwrap().unwrap_err().kind(), ErrorKind::Refused);
        Ok(())
    });
    check_under(&[Driver::Sim], &[], async |member| {
        assert_eq!(member.world().wait().unwrap_err().kind(), ErrorKind::Refused);
        Ok(())
    });
}

#[test]
fn virtual_time_is_exact_and_a_stall_is_named() {
    let scenario = Scenario::new("star:3");
    let times = launch(&scenario, async |member| {
        member.compute(Span::from_us(5) * member.rank().into()).await.unwrap();
        member.now().as_ns()
    });
    assert_eq!(times.unwrap(), [0, 5_000, 10_000]);

    let stalled = launch(&scenario, async |member| {
        let world = member.world().await.unwrap();
        if world.rank() == 1 {
            world.receive::<u8>(None, None, 1).await.unwrap();
        }
    });
    assert!(stalled.unwrap_err().to_string().contains("unfinished: 1."));
}

#[test]
fn attaching_to_nothing_says_where_it_looked() {
    let folder = tempfile::tempdir().unwrap();
    let error = Member::attach_to(folder.path().join("e0.sock")).unwrap_err();
    assert!(error.kind() == ErrorKind::Disconnected && error.to_string().contains("e0.sock"), "{error}");
}
