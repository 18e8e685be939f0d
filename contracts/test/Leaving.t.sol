// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract LeavingTest is Harness {
    function setUp() external {
        _begin(9);
    }

    function testOnlyAnActiveOrSuspendedPeerLeaves() external {
        _refused(F.WrongStatus.selector, abi.encode(D, F.Status.Unknown));
        _leave(D);
        _admit(D, 1, "");
        _refused(F.WrongStatus.selector, abi.encode(D, F.Status.Admitted));
        _leave(D);
        _submitAll(1);
        _finalize(_penalised(1, C, false));
        _leave(C);
        VM.assertEq(_state().active, uint256(2), "active");
        _refused(F.WrongStatus.selector, abi.encode(C, F.Status.Left));
        _leave(C);
        _refused(F.WrongStatus.selector, abi.encode(C, F.Status.Left));
        _submit(C, 2);
        _refused(F.WrongStatus.selector, abi.encode(C, F.Status.Left));
        _join(C, 0);
    }

    function testTheLastAwaitedPeerClosesTheRoundByLeaving() external {
        _submit(A, 1);
        _submit(B, 1);
        VM.expectEmit();
        emit F.Left(C, uint40(block.timestamp + LEAVE_DELAY_S));
        VM.expectEmit();
        emit F.RoundClosed(1);
        _leave(C);
        _finalize(_result(1));
        VM.assertEq(_state().awaited, uint256(2), "awaited");
    }

    function testLeavingDoesNotCloseARoundWithTooFewUpdates() external {
        _submit(A, 1);
        _leave(B);
        _leave(C);
        _isAt(F.Phase.Open, 1);
    }

    function testTheStakeReturnsOnceAfterTheDelay(bool inSetup) external {
        if (inSetup) {
            _deploy(9);
            _admit(C, 1, "");
            _join(C, STAKE);
        }
        _leave(C);
        _wait(LEAVE_DELAY_S - 1);
        _getsNothing(C);
        _wait(1);
        _withdraw(C);
        VM.assertEq(C.balance, STAKE, "stake");
        _getsNothing(C);
    }

    function testLeavingDodgesNoSlashAndLosesNoPay(bool slash) external {
        _submit(A, 1);
        _leave(A);
        _wait(LEAVE_DELAY_S);
        _getsNothing(A);
        _submit(B, 1);
        _submit(C, 1);
        _getsNothing(A);
        F.Result memory result = _scored(1, HALVING, 0);
        result.penalties = _penalised(1, A, slash).penalties;
        _finalize(result);
        VM.assertEq(abi.encode(_member(A).status, _state().awaited), abi.encode(F.Status.Left, 2), "status, awaited");
        _withdraw(A);
        VM.assertEq(A.balance, REWARD + (slash ? 0 : STAKE), "received");
    }

    function testReinstatingDoesNotLockTheStakeButJoiningDoes(bool withdrawn) external {
        _leave(C);
        fed.reinstate(C);
        _wait(LEAVE_DELAY_S);
        if (withdrawn) _withdraw(C);
        _join(C, withdrawn ? STAKE : 0);
        _getsNothing(C);
        _submitAll(1);
        _isAt(F.Phase.Closed, 1);
    }

    function testAPeerThatReturnsAfterSubmittingIsDueInTheNextRound() external {
        _submit(A, 1);
        _leave(A);
        fed.reinstate(A);
        VM.expectEmit();
        emit F.Joined(A, 2, 0);
        _join(A, 0);
        _submit(B, 1);
        _submit(C, 1);
        _finalize(_result(1));
        VM.assertEq(_state().awaited, uint256(3), "awaited");
    }

    function testAPenaltyReachesAPeerThatLeftAndWasReinstated() external {
        _submitAll(1);
        _leave(A);
        fed.reinstate(A);
        _finalize(_penalised(1, A, true));
        VM.assertEq(
            abi.encode(_member(A).status, _member(A).stakeWei, _state().active, _state().awaited),
            abi.encode(F.Status.Suspended, 0, 2, 2),
            "status, stake, active and awaited"
        );
    }

    function _getsNothing(address peer) private {
        _refused(F.NothingToWithdraw.selector, "");
        _withdraw(peer);
    }
}
