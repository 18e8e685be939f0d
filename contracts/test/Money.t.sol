// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

/// @dev A peer that refuses money, or withdraws again while it is being paid.
contract AwkwardPeer {
    bool public refuses;
    bytes public secondReply;

    receive() external payable {
        require(!refuses, F.TransferFailed(address(this)));
        (, secondReply) = msg.sender.call(abi.encodeCall(F.withdraw, ()));
    }

    function refuse() external {
        refuses = true;
    }
}

contract MoneyTest is Harness {
    function setUp() external {
        _begin(9);
    }

    function testOnlyARiseAboveTheHighIsPaid() external {
        int64[5] memory amounts = [HALVING, -HALVING, HALVING / 2, HALVING, 0];
        uint96[5] memory paidWei = [REWARD, 0, 0, REWARD / 2, 0];
        for (uint32 i; i < amounts.length; ++i) {
            _submitAll(i + 1);
            _finalizeBooking(_scored(i + 1, amounts[i], -1), [uint256(paidWei[i]), 0], 0);
        }
        VM.assertEq(_member(A).unclaimedWei, uint256(3 ether), "pay of A");
        VM.assertEq(_member(B).unclaimedWei, uint256(0), "pay of B");
        VM.assertEq(_member(B).score, -5, "score of B");
    }

    function testTotalPayFollowsTheHighestRunningScore(int24[8] memory amounts) external {
        (int256 running, int256 high) = (0, 0);
        for (uint32 i; i < amounts.length; ++i) {
            _submitAll(i + 1);
            _finalize(_scored(i + 1, amounts[i], 0));
            running += amounts[i];
            if (running > high) high = running;
        }
        VM.assertEq(_member(A).unclaimedWei, (uint256(high) * REWARD) / 1e9, "pay");
    }

    function testAShortPoolIsSharedProRata(uint64 seedA, uint64 seedB) external {
        (uint256 a, uint256 b) = (6e9 + (seedA >> 2), seedB >> 1);
        _submitAll(1);
        _finalize(_scored(1, int64(int256(a)), int64(int256(b))));
        VM.assertEq(_member(A).unclaimedWei, (POOL * a) / (a + b), "pay of A");
        VM.assertEq(_member(B).unclaimedWei, (POOL * b) / (a + b), "pay of B");
        VM.assertLe(fed.poolWei(), 1, "left in the pool");
    }

    function testPayThatLeftThePoolStillCountsTowardsItsLimit() external {
        _submitAll(1);
        _finalize(_scored(1, 5 * HALVING, 0));
        VM.deal(address(this), type(uint96).max);
        fed.fund{value: type(uint96).max - POOL}();
        _refused(F.PoolTooLarge.selector, abi.encode(2 ** 96));
        fed.fund{value: 1}();
        _submitAll(2);
        _finalize(_scored(2, type(int64).max - 5 * HALVING, 0));
        VM.assertEq(_member(A).unclaimedWei, (uint256(uint64(type(int64).max)) * REWARD) / 1e9, "pay of A");
    }

    function testSlashingBurnsTheStakeAndNobodyGains() external {
        _submitAll(1);
        _finalizeBooking(_penalised(1, C, true), [uint256(0), 0], STAKE);
        VM.assertEq(address(0).balance, STAKE, "burned");
        VM.assertEq(fed.poolWei(), uint256(POOL), "pool");
        _closeAfterTimeout();
        _refused(F.NothingToWithdraw.selector, "");
        _withdraw(C);
    }

    function testASuspendedPeerIsOutUntilReinstated(bool slash) external {
        _refused(F.WrongStatus.selector, abi.encode(C, F.Status.Active));
        fed.reinstate(C);
        _submitAll(1);
        _finalize(_penalised(1, C, slash));
        _refused(F.WrongStatus.selector, abi.encode(C, F.Status.Suspended));
        _submit(C, 2);
        _refused(F.WrongStatus.selector, abi.encode(C, F.Status.Suspended));
        _join(C, 0);
        VM.expectEmit();
        emit F.Reinstated(C);
        fed.reinstate(C);
        _refused(F.WrongStake.selector, abi.encode(1, slash ? STAKE : 0));
        _join(C, 1);
        _join(C, slash ? STAKE : 0);
        _submitAll(2);
        _isAt(F.Phase.Closed, 2);
    }

    function testPayIsFreeAtOnceAndStakeAtTheEnd() external {
        _submitAll(1);
        F.Result memory result = _scored(1, HALVING, 0);
        result.penalties = _penalised(1, C, false).penalties;
        _finalize(result);
        VM.expectEmit();
        emit F.Withdrawn(A, REWARD, 0);
        _withdraw(A);
        _refused(F.NothingToWithdraw.selector, "");
        _withdraw(A);
        _closeAfterTimeout();
        _withdraw(A);
        _withdraw(B);
        _withdraw(C);
        fed.withdraw();
        VM.assertEq(
            abi.encode(A.balance, B.balance, C.balance, address(this).balance, address(fed).balance),
            abi.encode(REWARD + STAKE, STAKE, STAKE, POOL - REWARD, 0),
            "balances"
        );
    }

    function testWithdrawingAgainDuringATransferGetsNothing() external {
        AwkwardPeer peer = _endWithAwkwardPeer();
        _withdraw(address(peer));
        VM.assertEq(address(peer).balance, REWARD + STAKE, "received");
        VM.assertEq(peer.secondReply(), abi.encodePacked(F.NothingToWithdraw.selector), "second reply");
    }

    function testARefusedTransferKeepsTheClaimAndBlocksNobody() external {
        AwkwardPeer peer = _endWithAwkwardPeer();
        peer.refuse();
        _refused(F.TransferFailed.selector, abi.encode(peer));
        _withdraw(address(peer));
        VM.assertEq(_member(address(peer)).unclaimedWei, uint256(REWARD), "claim");
        _withdraw(A);
        VM.assertEq(A.balance, STAKE, "stake of A");
    }

    function _endWithAwkwardPeer() private returns (AwkwardPeer peer) {
        peer = new AwkwardPeer();
        _admit(address(peer), 1, "awkward");
        _join(address(peer), STAKE);
        _submit(address(peer), 1);
        _submitAll(1);
        F.Result memory result = _scored(1, 0, HALVING);
        result.scores[1].peer = address(peer);
        _finalize(result);
        _closeAfterTimeout();
    }
}
