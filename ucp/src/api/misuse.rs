//! Misuse that must not compile. Stable rustdoc does not check error codes, so each case comes
//! after a twin that does compile and differs only in the fault.

macro_rules! cases {
    ($($name:ident: $code:literal { $($good:tt)* } but not { $($bad:tt)* })*) => {$(
        #[doc = concat!("```no_run\n", program!($($good)*), "\n```")]
        #[doc = concat!("```compile_fail,", $code, "\n", program!($($bad)*), "\n```")]
        mod $name {}
    )*};
}

macro_rules! program {
    ($($body:tt)*) => {
        concat!(
            "use {std::{mem, rc::Rc, sync::Arc, thread}, ucp::*};\n",
            "fn case(mut local: Worker, mut shared: Worker<Shared>, peer: Endpoint) {\n",
            stringify!($($body)*),
            "\n}",
        )
    };
}

cases! {
    borrowed_receive_outside_a_scope: "E0597" {
        let room = [0; 8];
        mem::forget(local.tag_recv(Tag(0), Box::new(room)));
    } but not {
        let mut room = [0; 8];
        mem::forget(local.tag_recv(Tag(0), &mut room));
    }

    borrowed_pieces_outside_a_scope: "E0597" {
        let data = [0; 8];
        mem::forget(peer.tag_send(Tag(0), Iov(vec![data.to_vec()])));
    } but not {
        let data = [0; 8];
        mem::forget(peer.tag_send(Tag(0), Iov(vec![&data])));
    }

    bytes_that_move_with_their_owner: "E0277" {
        drop(peer.tag_send(Tag(0), Box::new([0_u8; 8])));
    } but not {
        drop(peer.tag_send(Tag(0), [0_u8; 8]));
    }

    receive_into_shared_bytes: "E0277" {
        drop(local.tag_recv(Tag(0), Box::new([0_u8; 8])));
    } but not {
        drop(local.tag_recv(Tag(0), Arc::new([0_u8; 8])));
    }

    lending_what_dies_inside_the_scope: "E0597" {
        let mut room = [0; 8];
        local.scope(|scope| mem::forget(scope.tag_recv(Tag(0), scope.lend(&mut room))));
    } but not {
        local.scope(|scope| {
            let mut room = [0; 8];
            mem::forget(scope.tag_recv(Tag(0), scope.lend(&mut room)));
        });
    }

    touching_a_buffer_whose_request_was_leaked: "E0506" {
        let mut room = [0; 8];
        local.scope(|scope| mem::forget(scope.tag_recv(Tag(0), scope.lend(&mut room))));
        room[0] = 1;
    } but not {
        let mut room = [0; 8];
        local.scope(|scope| {
            mem::forget(scope.tag_recv(Tag(0), scope.lend(&mut room)));
            room[0] = 1;
        });
    }

    a_loan_that_outlives_its_scope: "E0521" {
        let (data, mut kept) = ([0; 8], None);
        local.scope(|scope| kept = Some(scope.lend(&data).into_inner()));
    } but not {
        let (data, mut kept) = ([0; 8], None);
        local.scope(|scope| kept = Some(scope.lend(&data)));
    }

    swapping_a_short_borrow_into_a_loan: "E0597" {
        let (long, short) = ([0; 8], [0; 8]);
        local.scope(|scope| {
            let mut lent = scope.lend(&long);
            *lent = &short;
            mem::forget(peer.tag_send(Tag(0), lent));
        });
    } but not {
        let long = [0; 8];
        local.scope(|scope| {
            let short = [0; 8];
            let mut lent = scope.lend(&long);
            *lent = &short;
            mem::forget(peer.tag_send(Tag(0), lent));
        });
    }

    mapping_borrowed_memory: "E0597" {
        let memory = vec![0; 8];
        mem::forget(Region::map(local.context(), memory, Rights::all()));
    } but not {
        let mut memory = vec![0; 8];
        mem::forget(Region::map(local.context(), &mut memory, Rights::all()));
    }

    gpu_memory_as_a_slice: "E0308" {
        let buf = GpuBuf::allocate(MemoryKind::Cuda, 0, 8).unwrap();
        drop(peer.try_tag_send(Tag(0), &buf.to_vec().unwrap()));
    } but not {
        let buf = GpuBuf::allocate(MemoryKind::Cuda, 0, 8).unwrap();
        drop(peer.try_tag_send(Tag(0), &buf));
    }

    borrowed_gpu_memory_outside_a_scope: "E0597" {
        let buf = GpuBuf::allocate(MemoryKind::Cuda, 0, 8).unwrap();
        local.scope(|scope| mem::forget(scope.tag_recv(Tag(0), scope.lend(&buf))));
    } but not {
        let buf = GpuBuf::allocate(MemoryKind::Cuda, 0, 8).unwrap();
        mem::forget(local.tag_recv(Tag(0), &buf));
    }

    a_word_that_outlives_its_region: "E0505" {
        let region = local.expose(8).unwrap();
        let word = region.atomic_u64(0);
        drop(word);
        drop(region);
    } but not {
        let region = local.expose(8).unwrap();
        let word = region.atomic_u64(0);
        drop(region);
        drop(word);
    }

    a_message_that_outlives_its_handler: "E0521" {
        let mut kept = Vec::new();
        local.on_am(AmId(0), move |_, message| kept.push(message.keep()));
    } but not {
        let mut kept = Vec::new();
        local.on_am(AmId(0), move |_, message| kept.push(message));
    }

    progress_inside_a_handler: "E0599" {
        local.on_am(AmId(0), |handle, _| drop(handle.flush()));
    } but not {
        local.on_am(AmId(0), |handle, _| drop(handle.progress()));
    }

    a_local_worker_on_another_thread: "E0277" {
        thread::spawn(move || shared.progress());
    } but not {
        thread::spawn(move || local.progress());
    }

    a_local_request_on_another_thread: "E0277" {
        let request = shared.flush();
        thread::spawn(move || drop(request));
    } but not {
        let request = local.flush();
        thread::spawn(move || drop(request));
    }

    a_local_buffer_in_a_shared_worker: "E0277" {
        let region = Arc::new(shared.expose(8).unwrap());
        drop(shared.tag_recv(Tag(0), region));
    } but not {
        let region = Rc::new(shared.expose(8).unwrap());
        drop(shared.tag_recv(Tag(0), region));
    }

    a_local_handler_in_a_shared_worker: "E0277" {
        let state = Rc::new(());
        local.on_am(AmId(0), move |_, _| drop(state.clone()));
    } but not {
        let state = Rc::new(());
        shared.on_am(AmId(0), move |_, _| drop(state.clone()));
    }
}
